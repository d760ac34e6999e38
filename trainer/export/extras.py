"""The packages of the `onnx` extra."""

from importlib.util import find_spec

from trainer.errors import refuse


def require_onnx(key: str, *packages: str) -> None:
    """Refuse `key` unless `packages` are installed."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise refuse(
            key,
            f"An ONNX file needs the extra `onnx` (not installed: {', '.join(missing)}).\n"
            "Install train as before, with the extra: pip install '.[onnx]' in its checkout.",
        )
