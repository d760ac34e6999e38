"""Hiding the secrets that were typed into a config, in reports and records that are shared."""

import re
from typing import Any

HIDDEN = "(hidden)"

_SECRET_KEY = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|webhook"
    r"|(api|access|private)[_-]?key|(^|[._-])(token|key|auth)($|\.)",
    re.IGNORECASE,
)
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]{1,2000}\?)[^\s\"']+")


def without_credentials(text: str) -> str:
    """Without the user, password and query of any URL."""
    return _QUERY.sub(rf"\1{HIDDEN}", _USER.sub("", text)) if "://" in text else text


def masked(key: str, value: Any) -> Any:
    """The value of a dotted key, without whatever has the name of a secret."""
    if _SECRET_KEY.search(key) and value is not None:
        return HIDDEN
    if isinstance(value, dict):
        return {name: masked(str(name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [masked("", item) for item in value]
    return value
