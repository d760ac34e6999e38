"""Scores, answers and graphs of a model with named inputs and outputs, on examples made by hand."""

import io
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from trainer.data.sources import Source
from trainer.errors import InputError
from trainer.export.onnx_graph import USAGE_PROPERTY, GraphUsage, write_onnx
from trainer.export.onnx_runtime import OnnxModel
from trainer.export.program import Exportable, write_program
from trainer.inference.prediction_arrays import write_arrays
from trainer.inference.prediction_table import format_predictions
from trainer.inference.run import Run
from trainer.schema.run import RunSpec
from trainer.schema.task.own import FromModelSpec
from trainer.signature import DataInfo, Field
from trainer.tasks import build_task
from trainer.tasks.wiring import connect

FIELDS = {"image": Field((2, 3), "float32"), "shop": Field((), "int64"), "note": Field((), "bool")}
ROWS = 2500


class Examples(Source):
    def __init__(self, count):
        chance = np.random.default_rng(0)
        self.origins = np.arange(count)
        self._arrays = {
            name: (chance.random((count, *field.shape)) * 4).astype(field.dtype)
            for name, field in FIELDS.items()
        }

    fields = property(lambda self: FIELDS)
    arrays = property(lambda self: self._arrays)

    def take(self, rows, keys=None):
        return {name: array[rows] for name, array in self._arrays.items()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.shops, self.linear = nn.Embedding(4, 3), nn.Linear(3, 3)

    def forward(self, shop, image):
        made = self.linear(image + self.shops(shop)[:, None] + image.mean(dim=1, keepdim=True))
        loss = (made - image).square().mean(dim=(1, 2))
        # Names that an input has too, and that ONNX gives to a value inside.
        return {"loss": loss, "image": made, "mean": made.sum(dim=1), "same": loss, "none": None}


@pytest.fixture(scope="module")
def run():
    info, model = DataInfo(FIELDS, None), Net().eval()
    task = build_task(FromModelSpec(), info)
    connect(task, model)
    fitted = SimpleNamespace(
        info=info, signature=SimpleNamespace(inputs=None), model_dump_json=lambda: "{}"
    )
    return Run(RunSpec(task=FromModelSpec()), model, torch.device("cpu"), task, fitted, "a test")


def outputs_of(model, source):
    with torch.no_grad():
        outputs = model(**{name: torch.tensor(source.arrays[name]) for name in ("image", "shop")})
    return {name: each for name, each in outputs.items() if each is not None}


def written(write, run):
    write(file := io.BytesIO(), Exportable(run.spec, run.forward, run.task, run.preprocessing))
    return file.getvalue()


def test_scores_need_no_target(run):
    mean = outputs_of(run.forward, Examples(ROWS))["loss"].mean().item()
    assert run.score(Examples(ROWS)) == pytest.approx({"loss": mean, "same": mean})


@pytest.mark.parametrize("count", [0, 1, ROWS])
def test_arrays_keep_their_shapes(run, count):
    source, ids = Examples(count), [f"r{at}" for at in range(count)]
    write_arrays(file := io.BytesIO(), run.answers(source), {"id": ids, "Loss": ids})
    found = dict(np.load(io.BytesIO(file.getvalue())))
    assert found.pop("id").tolist() == found.pop("input_Loss").tolist() == ids
    found = {name: torch.tensor(array) for name, array in found.items()}
    torch.testing.assert_close(found, outputs_of(run.forward, source))


def test_a_table_has_a_column_for_each_number_unless_they_are_too_many(run):
    header, _ = b"".join(format_predictions(next(run.answers(Examples(1))), {})).splitlines()
    assert header.startswith(b"loss,image_0,image_1,") and header.endswith(b",mean_2,same")
    with pytest.raises(InputError, match=r"output=NAME\.npz"):
        list(format_predictions({"picture": torch.zeros(1, 3, 128, 128)}, {}))


def test_a_program_takes_its_inputs_by_name(run):
    program = torch.export.load(io.BytesIO(written(write_program, run))).module()
    for source in (Examples(1), Examples(7)):
        torch.testing.assert_close(outputs_of(program, source), outputs_of(run.forward, source))


def test_an_onnx_graph_names_its_inputs_and_outputs(run):
    content = written(write_onnx, run)
    onnx.checker.check_model(content)
    session = onnxruntime.InferenceSession(content)
    inputs = {node.name: node.shape for node in session.get_inputs()}
    assert inputs == {"image": ["batch", 2, 3], "shop": ["batch"]}
    assert [node.name for node in session.get_outputs()] == ["loss", "output_image", "mean", "same"]
    usage = session.get_modelmeta().custom_metadata_map[USAGE_PROPERTY]
    graph = OnnxModel(session, run.preprocessing, GraphUsage.model_validate_json(usage))
    assert graph.is_consistent()
    for source in (Examples(1), Examples(7)):
        torch.testing.assert_close(outputs_of(graph, source), outputs_of(run.forward, source))
