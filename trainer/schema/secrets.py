"""Finding the passwords that were typed into a config, so that they are stored nowhere."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "(hidden)"

_NAME = (
    r"(secret|passw(or)?d|passphrase|credentials?|authorization|webhook([_-]?url)?"
    r"|(api|access|account|private|secret)[_-]?key|token|(?<![a-z])auth)"
)
_PASSWORD_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
_TOKEN_OF_TEXT = re.compile(
    r"(pad|padding|[bes]os|unk|unknown|oov|sep|cls|class|mask|blank|start|end|stop|special)_token$",
    re.IGNORECASE,
)
_SUSPECT_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|webhook"
    r"|(api|access|private)[_-]?key|(^|[._-])(token|key|auth)($|\.)",
    re.IGNORECASE,
)
_FREE_NAMES = ("args", "metadata", "tags", "fields", "labels")
"""The mappings in which users choose the names. Elsewhere `password` may be a column."""

_REFERENCE = r"\$\{[^{}]*\}"
_IN_TEXT = [
    # user:PASSWORD@host. A password may hold a slash, unless it could be a port.
    re.compile(
        rf"(://(?:{_REFERENCE}|(?!\$\{{)[^/:\[\s]){{0,200}}:)"
        r"([^/\n]{1,2000}|(?!\d*/)[^@\s]{1,2000})(?=@)"
    ),
    # A user without a password is a token.
    re.compile(r"(https?://)([^/:@\s]{1,2000})(?=@)"),
    # In a URL's query, or in a connection string.
    re.compile(
        rf"([?&;][\w-]{{0,40}}(?:{_NAME}|sig|signature|pwd|(?<![a-z])key)=)([^&;\s\"']+)",
        re.IGNORECASE,
    ),
]
_UNRESOLVED = re.compile(r"(?<!\\)\$\{")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]{1,2000}\?)[^\s\"']+")


def is_password_name(name: str) -> bool:
    return bool(_PASSWORD_NAME.search(name)) and not _TOKEN_OF_TEXT.search(name)


def concealed(value: Any, key: tuple[str, ...] = ()) -> Any:
    """Replace each password in a part of a config by `HIDDEN`. A `${...}` is none, and stays."""
    if isinstance(value, dict):
        return {name: concealed(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [concealed(item, key) for item in value]
    if _is_named_password(value, key):
        return HIDDEN
    return without_passwords(value) if isinstance(value, str) else value


def passwords(value: Any, key: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """What `concealed` hides or has hidden, each with its key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from passwords(item, (*key, name))
    elif isinstance(value, list):
        for item in value:
            yield from ((key, found) for _, found in passwords(item, key))
    elif _is_named_password(value, key):
        yield key, str(value)
    elif isinstance(value, str):
        found = (match.groups()[-1] for pattern in _IN_TEXT for match in pattern.finditer(value))
        yield from ((key, text) for text in found if not _UNRESOLVED.search(text))


def without_passwords(text: str) -> str:
    """Replace the password of each URL by `HIDDEN`."""
    for pattern in _IN_TEXT:
        text = pattern.sub(_hidden, text)
    return text


def _hidden(match: re.Match[str]) -> str:
    return match[0] if _UNRESOLVED.search(match.groups()[-1]) else match[1] + HIDDEN


def _is_named_password(value: Any, key: tuple[str, ...]) -> bool:
    free = next((key[at + 1 :] for at, name in enumerate(key) if name in _FREE_NAMES), ())
    if type(value) is int:
        return any(name.lower().endswith("password") for name in free)
    if not isinstance(value, str) or not value:
        return False
    return any(map(is_password_name, free)) and not _UNRESOLVED.search(value)


def without_credentials(text: str) -> str:
    """Remove the user, password and query of any URL, for a page that is shared."""
    if "://" not in text:
        return text
    return _QUERY.sub(rf"\1{HIDDEN}", _USER.sub("", without_passwords(text)))


def masked(key: str, value: Any) -> Any:
    """Hide every value with a name like a secret's, for a page that is shared."""
    if _SUSPECT_NAME.search(key) and value is not None:
        return HIDDEN
    if isinstance(value, dict):
        return {name: masked(str(name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [masked("", item) for item in value]
    return value
