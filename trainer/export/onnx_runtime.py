"""Runs an exported graph on ONNX Runtime."""

from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor
from torch.nn import functional

from trainer.checkpoint.encrypted_text import decrypt_text
from trainer.checkpoint.inputs import KeyFile
from trainer.data import Preprocessing
from trainer.errors import refuse
from trainer.export.onnx_graph import INPUT, PREPROCESSING_PROPERTY, USAGE_PROPERTY, GraphUsage
from trainer.extras import require
from trainer.runtime.calling import Outputs
from trainer.signature import POSITIONS, TokenInputs
from trainer.wording import excerpt, listing

_KEY = "weights"
_FATAL_ONLY = 4


def open_onnx(path: str | Path, key_file: str | None = None, threads: int = 1) -> "OnnxModel":
    """Open a file that `mode=export` wrote, on the CPU."""
    session = _session(Path(path), threads)
    metadata = session.get_modelmeta().custom_metadata_map
    if (stored := metadata.get(PREPROCESSING_PROPERTY)) is None:
        raise refuse(_KEY, f"{path} holds no preprocessing: it was not written by mode=export.")
    content = decrypt_text(stored.encode(), Path(path), KeyFile(key_file))
    preprocessing = Preprocessing.parse(content, str(path))
    try:
        usage = GraphUsage.model_validate_json(metadata.get(USAGE_PROPERTY, "{}"))
    except ValidationError:
        raise refuse(_KEY, f"The metadata of {path} is damaged. Export it again.") from None
    if usage.takes_columns:
        raise refuse(_KEY, f"{path} is for other programs. Export it without export.preprocess.")
    model = OnnxModel(session, preprocessing, usage)
    if not model.is_consistent():
        raise refuse(_KEY, f"The graph in {path} does not fit its preprocessing. Export it again.")
    return model


class OnnxModel:
    """A graph that is called as its model was, and returns the same structure."""

    def __init__(self, session: Any, preprocessing: Preprocessing, usage: GraphUsage) -> None:
        self.preprocessing, self.usage = preprocessing, usage
        self._session = session
        self._shapes = {node.name: tuple(node.shape[1:]) for node in session.get_inputs()}
        inputs = preprocessing.signature.inputs
        self._tokens = inputs if isinstance(inputs, TokenInputs) else None

    def is_consistent(self) -> bool:
        """Say whether the graph's inputs and outputs are those that its metadata describes."""
        outputs, fields = self.usage.outputs, self.preprocessing.info.inputs
        count = len(outputs) if isinstance(outputs, list) else outputs or 1
        shapes = {name: field.shape for name, field in fields.items()}
        if self._tokens:
            shapes[INPUT] = self._tokens.shape
        elif len(shapes) == 1:
            shapes[INPUT] = next(iter(shapes.values()))
        # The user's task may feed the model anything.
        fits = self.usage.task_code or self._shapes.items() <= shapes.items()
        return bool(fits) and count == len(self._session.get_outputs())

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Outputs:
        if self._tokens and self._tokens.packed and POSITIONS in kwargs:
            # The graph takes tokens alone, and numbers their places itself.
            if (kwargs.pop(POSITIONS)[:, 1:] == 0).any():
                reason = "The graph cannot keep packed conversations apart. Use the run's weights."
                raise refuse(_KEY, reason)
            args, kwargs = tuple(kwargs.values()), {}
        if len(args) > len(self._shapes) or (kwargs and kwargs.keys() != self._shapes.keys()):
            raise refuse(
                _KEY,
                f"The graph takes only {listing(list(self._shapes))}. It has no input for a label, "
                "so a model that needs one for its loss is scored with the run's own weights.",
            )
        given = kwargs or dict(zip(self._shapes, args, strict=False))
        length = None
        if (tokens := self._tokens) and self._shapes.get(INPUT) == tokens.shape:
            # The graph takes one length. No model's output depends on the padding to its right.
            length, padding = given[INPUT].shape[1], tokens.padding or 0
            given[INPUT] = functional.pad(given[INPUT], (0, tokens.length - length), value=padding)
        arrays = self._session.run(None, {name: t.numpy(force=True) for name, t in given.items()})
        outputs = [torch.from_numpy(array) for array in arrays]
        outputs = [each[:, :length] if each.ndim == 3 else each for each in outputs]
        if isinstance(keys := self.usage.outputs, list):
            return dict(zip(keys, outputs, strict=True))
        return outputs[0] if keys is None else tuple(outputs)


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
