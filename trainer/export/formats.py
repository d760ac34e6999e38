"""The formats that `output` may name by its ending, and what each needs."""

from pathlib import Path

from trainer.errors import Problems, did_you_mean
from trainer.export.onnx_graph import write_onnx
from trainer.export.program import write_program
from trainer.export.weights import write_mindspore, write_safetensors
from trainer.extras import require
from trainer.schema.data.mix import training_paths
from trainer.schema.run import RunSpec

WEIGHT_FORMATS = {".safetensors": write_safetensors, ".ckpt": write_mindspore}
GRAPH_FORMATS = {".onnx": write_onnx, ".pt2": write_program}
JSON = ".json"


def check_format(spec: RunSpec, output: Path) -> None:
    """Refuse an ending that names no format, or one whose sources or libraries are missing."""
    problems, suffix = Problems(), output.suffix.lower()
    if suffix not in (suffixes := [*WEIGHT_FORMATS, *GRAPH_FORMATS, JSON]):
        hint = did_you_mean(suffix, suffixes)
        problems.add("output", f"Its ending chooses the format: {', '.join(suffixes)}.{hint}")
    has_data = spec.data.type == "custom" or training_paths(spec.data)
    if suffix in GRAPH_FORMATS and spec.run_dir is None and not has_data:
        problems.add(
            "input",
            f"A {suffix} file holds the network and its preprocessing too, not only weights.\n"
            "Name them with run_dir=, or with a recipe: +experiment=NAME.",
        )
    if suffix == JSON and (spec.run_dir is None or spec.input or spec.weights):
        reason = "A .json file takes a run's preprocessing. Give run_dir=, and no input or weights."
        problems.add("output", reason)
    if suffix == ".onnx":
        with problems.collect():
            require("output", "onnx", "onnx", "onnxscript")
    problems.raise_if_any()
