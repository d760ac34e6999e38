"""Running an exported graph on ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.checkpoint.encrypted_text import decrypt_text
from trainer.checkpoint.inputs import KeyFile
from trainer.data import Preprocessing
from trainer.errors import refuse
from trainer.export.onnx_graph import INPUT, OUTPUT, PREPROCESSING_PROPERTY
from trainer.extras import require
from trainer.signature import TokenInputs
from trainer.wording import excerpt

_KEY = "weights"
_FATAL_ONLY = 4


def open_onnx(
    path: str | Path, key_file: str | None = None, threads: int = 1
) -> tuple[Callable[[Tensor], Tensor], Preprocessing]:
    """The forward pass, on the CPU, and the preprocessing of a file that `mode=export` wrote."""
    session = _session(Path(path), threads)
    stored = session.get_modelmeta().custom_metadata_map.get(PREPROCESSING_PROPERTY)
    if stored is None:
        raise refuse(_KEY, f"{path} holds no preprocessing: it was not written by mode=export.")
    content = decrypt_text(stored.encode(), Path(path), KeyFile(key_file))
    preprocessing = Preprocessing.parse(content, str(path))
    inputs = [(node.name, tuple(node.shape[1:])) for node in session.get_inputs()]
    outputs = [node.name for node in session.get_outputs()]
    if inputs != [(INPUT, tuple(preprocessing.input_shape))] or outputs != [OUTPUT]:
        raise refuse(_KEY, f"The graph in {path} does not fit its preprocessing. Export it again.")

    def forward(batch: Tensor) -> Tensor:
        (result,) = session.run([OUTPUT], {INPUT: batch.numpy(force=True)})
        return torch.from_numpy(result)

    if isinstance(tokens := preprocessing.features.inputs, TokenInputs):
        return partial(_at_full_length, forward, tokens), preprocessing
    return forward, preprocessing


def _at_full_length(
    forward: Callable[[Tensor], Tensor], tokens: TokenInputs, batch: Tensor
) -> Tensor:
    """The graph takes one length. No model's output depends on the padding to its right."""
    length = batch.shape[1]
    outputs = forward(functional.pad(batch, (0, tokens.length - length), value=tokens.padding or 0))
    return outputs[:, :length] if outputs.ndim == 3 else outputs


def _session(path: Path, threads: int) -> Any:
    require(_KEY, "onnx", "onnxruntime")
    import onnxruntime

    if not path.is_file():
        raise refuse(_KEY, f"There is no file {path}. Write one with mode=export output={path}.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # Threads that spin while they wait starve each other on a busy machine.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower class.
        raise refuse(_KEY, f"ONNX Runtime cannot load {path}: {excerpt(str(error))}") from None
