"""Writes the model as an ONNX graph, with what it takes to use that as metadata."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO

import torch
from pydantic import BaseModel
from torch import Tensor

from trainer.errors import refuse
from trainer.export.onnx_inputs import table_to_encode, with_encoding
from trainer.export.program import Exportable, example_call, trace
from trainer.runtime.calling import Outputs, arguments_of
from trainer.schema.task.base import LossSpec
from trainer.tasks.base import Wiring
from trainer.torch_internals import ONNX_REGISTRY_LOGGER
from trainer.wording import headline

INPUT, OUTPUT = "inputs", "outputs"
"""The names of a lone input and output. Several by position are numbered, as in `inputs_0`."""
PREPROCESSING_PROPERTY, USAGE_PROPERTY = "preprocessing", "usage"
OPSET = 20
# Protocol Buffers stop at 2 GiB; the rest is room for the graph.
MAX_WEIGHT_BYTES = 2**31 - 2**26


class GraphUsage(BaseModel, frozen=True):
    """How the graph is called, and what its outputs mean. The defaults suit a file without it."""

    task: str = "auto"
    task_code: str | None = None
    """The `task._target_` of the run. It is never imported on the word of a file."""
    loss: LossSpec | None = None
    """The user's loss, with only the arguments that change what the outputs stand for."""
    wiring: Wiring | None = None
    outputs: list[str] | int | None = None
    """The keys of a mapping, or the length of a tuple. None for one tensor."""
    takes_columns: bool = False
    """Whether it encodes a table's columns itself."""


def write_onnx(file: BinaryIO, trained: Exportable) -> None:
    from onnx_ir.passes.common import NameFixPass

    model, task = trained.model, trained.task
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size > MAX_WEIGHT_BYTES:
        reason = f"The weights take {size / 2**30:.1f} GiB; one ONNX file holds under 2. Use .pt2."
        raise refuse("output", reason)
    table = table_to_encode(trained.preprocessing) if trained.spec.export.preprocess else None
    inputs, outputs = example_call(model, task)
    args, kwargs = arguments_of(inputs)
    if table and len(args) + len(kwargs) > 1:
        raise refuse("export.preprocess", "The task gives the model more than the table's row.")
    input_names = list(kwargs) or _numbered(INPUT, len(args))
    program = trace(model, task)
    try:
        with _quiet_exporter():
            exported = torch.onnx.export(
                program,
                input_names=input_names,
                output_names=_output_names(outputs, input_names),
                dynamic_shapes=({0: "batch"},) * len(input_names),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = f"The model cannot be converted to ONNX. {headline(error.__cause__ or error)}"
        raise refuse("output", f"{reason}\nUse .pt2.") from None
    assert exported is not None
    NameFixPass()(exported.model)  # a value inside may have an output's name, such as `mean`
    exported.model.metadata_props[PREPROCESSING_PROPERTY] = trained.stored_preprocessing()
    exported.model.metadata_props[USAGE_PROPERTY] = _usage(trained, outputs).model_dump_json()
    proto = exported.model_proto
    file.write((with_encoding(proto, table) if table else proto).SerializeToString())


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{at}" for at in range(count)]


def _output_names(outputs: Outputs, input_names: list[str]) -> list[str]:
    if not isinstance(outputs, Mapping):
        return _numbered(OUTPUT, 1 if isinstance(outputs, Tensor) else len(outputs))
    return [f"output_{name}" if name in input_names else name for name in outputs]


def _usage(trained: Exportable, outputs: Outputs) -> GraphUsage:
    task = trained.spec.task
    if isinstance(loss := getattr(task, "loss", None), LossSpec):
        # Other arguments may hold a secret.
        kept = {name: value for name, value in loss.args.items() if name == "log_input"}
        loss = loss.model_copy(update={"args": kept})
    keys = list(outputs) if isinstance(outputs, Mapping) else None
    return GraphUsage(
        task=task.type,
        task_code=getattr(task, "target", None),
        loss=loss if isinstance(loss, LossSpec) else None,
        wiring=trained.task.wiring,
        takes_columns=trained.spec.export.preprocess,
        outputs=len(outputs) if isinstance(outputs, tuple) else keys,
    )


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter warns of torch's own deprecations, and that torchvision is not installed."""
    logger = logging.getLogger(ONNX_REGISTRY_LOGGER)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.filterwarnings("ignore", "# The axis name: batch will not be used")
            yield
    finally:
        logger.setLevel(level)
