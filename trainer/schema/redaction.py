"""Taking this process's secrets out of messages, in which any library may have quoted them."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from trainer.schema.secrets import HIDDEN, concealed, is_password_name, passwords, without_passwords

_SHORTEST = 6
"""A shorter text is too often a part of an ordinary word or number."""

_stand_ins: dict[str, str] = {}


def register(config: dict[str, Any], variables: Iterable[str]) -> None:
    """From now on, redact the passwords of `config` and of the environment, and these variables."""
    found: dict[str, str] = {}
    for _, text in (*passwords(config), *passwords(list(os.environ.values()))):
        found |= dict.fromkeys((text, unquote(text)), HIDDEN)
    for name in (*filter(is_password_name, os.environ), *variables):
        found[os.environ.get(name, "")] = f"${{{name}}}"
    _stand_ins.update({t: name for t, name in found.items() if len(t) >= _SHORTEST and t != HIDDEN})


def redacted(value: Any) -> Any:
    """Replace passwords in text by `HIDDEN`, and secret variables by `${NAME}`."""
    if not isinstance(value, str):
        return value
    for secret in sorted(_stand_ins, key=len, reverse=True):
        value = value.replace(secret, _stand_ins[secret])
    return without_passwords(value)


def comparable(value: Any, key: tuple[str, ...] = ()) -> Any:
    """Make config values safe to store and compare. In `args`, secret text is hashed."""
    if isinstance(value, dict):
        return {name: comparable(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [comparable(item, key) for item in value]
    value = concealed(value, key)
    if "args" in key and redacted(value) != value:
        return f"sha256:{hashlib.sha256(value.encode()).hexdigest()}"
    return value
