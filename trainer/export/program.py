"""The model as a `torch.export` program."""

import io
from typing import BinaryIO

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from trainer.checkpoint.encrypted_text import encrypt_text
from trainer.data import Preprocessing

PREPROCESSING_FILE = "preprocessing.json"


def trace(model: nn.Module, preprocessing: Preprocessing) -> ExportedProgram:
    """The forward pass in evaluation mode, for any number of preprocessed examples."""
    # Two examples, because a size of one would be traced as a constant.
    example = torch.zeros(
        2, *preprocessing.input_shape, dtype=getattr(torch, preprocessing.features.inputs.dtype)
    )
    program = torch.export.export(
        model.eval(), (example,), dynamic_shapes=({0: Dim("batch", min=1)},)
    )
    for node in program.graph.nodes:
        # It would carry this machine's paths into the file.
        node.meta.pop("stack_trace", None)
    return program


def write_program(
    file: BinaryIO, model: nn.Module, preprocessing: Preprocessing, key_file: str | None
) -> None:
    program = trace(model, preprocessing)
    # They would be stored as a pickle.
    program.example_inputs = None
    # torch's archive writer turns a failed write into an error of its own, so it gets no file.
    archive = io.BytesIO()
    extra_files = {PREPROCESSING_FILE: encrypt_text(preprocessing.model_dump_json(), key_file)}
    torch.export.save(program, archive, extra_files=extra_files)
    file.write(archive.getbuffer())
