"""The optional parts of the install."""

from importlib.util import find_spec

from trainer.errors import refuse


def require(key: str, extra: str, *packages: str) -> None:
    """Refuse `key` unless `packages`, which come with `extra`, are installed."""
    if missing := [package for package in packages if find_spec(package) is None]:
        needed = f"It needs the extra `{extra}` (not installed: {', '.join(missing)})."
        raise refuse(key, f"{needed}\n{advice(extra)}")


def advice(extra: str) -> str:
    """Say how to install `extra`."""
    # By path: in a package index, the name `train` is somebody else's.
    return f"Install train as before, with the extra: pip install '.[{extra}]' in its checkout."
