"""Writes the model as a `torch.export` program, which is also the first step to ONNX."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from trainer.checkpoint.encrypted_text import encrypt_text
from trainer.data import Preprocessing
from trainer.errors import refuse
from trainer.runtime.calling import Inputs, Outputs, arguments_of, call
from trainer.schema.run import RunSpec
from trainer.signature import INPUTS
from trainer.tasks import Task
from trainer.tasks.wiring import without_label
from trainer.wording import headline

PREPROCESSING_FILE = "preprocessing.json"
_BATCH = Dim("batch", min=1)


@dataclass(frozen=True)
class Exportable:
    """A model with its weights, and all that a graph of it must carry."""

    spec: RunSpec
    model: nn.Module
    task: Task
    preprocessing: Preprocessing

    def stored_preprocessing(self) -> str:
        return encrypt_text(self.preprocessing.model_dump_json(), self.spec.checkpoint.key_file)


def write_program(file: BinaryIO, trained: Exportable) -> None:
    program = trace(trained.model, trained.task)
    # They would be stored as a pickle.
    program.example_inputs = None
    # torch's archive writer turns a failed write into an error of its own, so it gets no file.
    archive = io.BytesIO()
    extra_files = {PREPROCESSING_FILE: trained.stored_preprocessing()}
    torch.export.save(program, archive, extra_files=extra_files)
    file.write(archive.getbuffer())


def trace(model: nn.Module, task: Task) -> ExportedProgram:
    """Trace the forward pass in evaluation mode, for any number of examples with no label."""
    inputs, _ = example_call(model, task)
    args, kwargs = arguments_of(inputs)
    shapes: Any = torch.export.ShapesCollection()
    for tensor in (*args, *kwargs.values()):
        shapes[tensor] = {0: _BATCH} if tensor.shape[:1] == (2,) else {}
    with model.register_forward_hook(lambda _, __, outputs: _plain(outputs)):
        try:
            program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
        except Exception as error:  # torch's errors in tracing share no narrower class
            reason = f"torch.export cannot trace the model. {headline(error)}"
            raise refuse(
                "output", f"{reason}\nIts weights can go to a .safetensors file."
            ) from None
    for node in program.graph.nodes:
        # It would carry this machine's paths into the file.
        node.meta.pop("stack_trace", None)
    return program


@torch.no_grad()
def example_call(model: nn.Module, task: Task) -> tuple[Inputs, Outputs]:
    """Call the model in evaluation mode on zeros. Return its arguments, and its plain outputs."""
    if task.data.target and task.data.target.kind == "seq2seq":
        reason = "An encoder-decoder writes in a loop, which one graph does not hold."
        raise refuse("output", f"{reason} Use export.format=huggingface.")
    # Two examples, because a size of one would be traced as a constant.
    batch = {
        name: torch.zeros(2, *field.shape, dtype=getattr(torch, field.dtype))
        for name, field in task.data.inputs.items()
    }
    if (target := task.data.target) and target.vocabulary:  # one text in a row, and no pairs
        batch = {INPUTS: torch.zeros(2, target.shape[0], dtype=batch[INPUTS].dtype)}
    elif target and target.kind == "similarity":
        batch = {INPUTS: batch[INPUTS][..., :1]}
    with without_label(task, "be exported as a graph"):
        inputs = task.feed(batch)
        return inputs, _plain(call(model.eval(), inputs))


def _plain(outputs: Any) -> Outputs:
    """A tensor, or a dict or tuple of tensors, so that a reader needs no class of the model's."""
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, Mapping):
        plain: Any = {name: each for name, each in outputs.items() if isinstance(each, Tensor)}
    else:
        is_flat = isinstance(outputs, tuple | list) and all(isinstance(t, Tensor) for t in outputs)
        plain = tuple(outputs) if is_flat else ()
    if not plain:
        raise refuse("model", "A graph returns a tensor, or a mapping or tuple of tensors.")
    return plain
