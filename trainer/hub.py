"""Reading from the Hugging Face Hub, or from a folder in its layout."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trainer.errors import InputError, refuse
from trainer.extras import require

TIMM = "timm_wrapper"
"""The type under which transformers opens the models of timm."""
_LONGEST_CAUSE = 400


@contextmanager
def reading(key: str, name: str, what: str) -> Iterator[str]:
    """Yield the name for transformers to load, and turn its failures into a refusal of `key`."""
    require(key, "huggingface", "transformers")
    path = os.path.expanduser(name)  # noqa: PTH111 (a Path would lose the leading `./`)
    if path.startswith(("/", ".")) and not Path(path).exists():
        raise refuse(key, f"There is no folder {path}.")
    make_quiet()
    try:
        yield path
    except InputError:
        raise
    except Exception as error:  # The libraries' errors share no narrower class.
        raise refuse(key, f"Its {what} cannot be loaded. {_cause(error)}") from None


def make_quiet() -> None:
    """Keep transformers from logging, and from leaving a thread behind: the supervisor forks."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    from tqdm import tqdm
    from transformers.utils import logging

    tqdm.monitor_interval = 0
    logging.set_verbosity_error()


def model_config(key: str, name: str) -> Any:
    """Load a model's transformers config, without running any code that comes with it."""
    with reading(key, name, "config") as path:
        from transformers import AutoConfig, PreTrainedConfig

        if PreTrainedConfig.get_config_dict(path)[0].get("model_type") == TIMM:
            require_timm(key)
        return AutoConfig.from_pretrained(path, trust_remote_code=False)


def require_timm(key: str) -> None:
    """Refuse `key` unless timm can be imported."""
    require(key, "timm", "timm", "torchvision")
    try:
        import_module("timm")
    except Exception as error:  # A torchvision for another torch raises one of several kinds.
        raise refuse(
            key,
            f"It needs timm, which fails to import: {_cause(error)}\nUsually torchvision is not "
            f"built for this torch ({version('torch')}). Install both from the same source.",
        ) from None


def _cause(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "It needs code of its own, and only what is part of transformers is run."
    return " ".join(str(error).split())[:_LONGEST_CAUSE]
