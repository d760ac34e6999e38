"""The formats that `output` may name by its ending, and what each needs."""

from pathlib import Path

from trainer.errors import Problems, did_you_mean, refuse
from trainer.export.huggingface import check_folder_format
from trainer.export.onnx_graph import write_onnx
from trainer.export.program import write_program
from trainer.export.weights import write_mindspore, write_safetensors
from trainer.extras import require
from trainer.schema.data.mix import training_paths
from trainer.schema.export import ExportSpec
from trainer.schema.run import RunSpec

WEIGHT_FORMATS = {".safetensors": write_safetensors, ".ckpt": write_mindspore}
GRAPH_FORMATS = {".onnx": write_onnx, ".pt2": write_program}
JSON = ".json"


def check_format(spec: RunSpec, output: Path) -> None:
    """Refuse an ending that names no format, or one whose sources or libraries are missing."""
    problems, suffix = Problems(), output.suffix.lower()
    suffixes, is_folder = [*WEIGHT_FORMATS, *GRAPH_FORMATS, JSON], bool(spec.export.format)
    if is_folder and suffix in suffixes:
        reason = f"It writes a folder, and output names a {suffix} file. Give one of the two."
        raise refuse("export.format", reason)
    if not is_folder and suffix not in suffixes:
        problems.add(
            "output",
            f"Its ending chooses the format: {', '.join(suffixes)}.{did_you_mean(suffix, suffixes)}"
            "\nFor a folder, set export.format=huggingface or adapter.",
        )
    for name in ("dtype", "standardized"):
        if not is_folder and getattr(spec.export, name) != getattr(ExportSpec(), name):
            problems.add(f"export.{name}", "It is for a folder. Set export.format too.")
    if spec.export.preprocess and suffix != ".onnx":
        problems.add("export.preprocess", "It is for an .onnx file.")
    elif spec.export.preprocess and spec.checkpoint.key_file:
        problems.add("export.preprocess", "The graph would show the encrypted run's categories.")
    has_data = spec.data.type == "custom" or training_paths(spec.data)
    if (is_folder or suffix in GRAPH_FORMATS) and spec.run_dir is None and not has_data:
        problems.add(
            "input",
            f"{'The folder' if is_folder else f'A {suffix} file'} holds the network and its "
            "preprocessing too, not only weights.\n"
            "Name them with run_dir=, or with a recipe: +experiment=NAME.",
        )
    elif is_folder:
        check_folder_format(spec, problems)
    if suffix == JSON and (spec.run_dir is None or spec.input or spec.weights):
        reason = "A .json file takes a run's preprocessing. Give run_dir=, and no input or weights."
        problems.add("output", reason)
    if suffix == ".onnx":
        with problems.collect():
            require("output", "onnx", "onnx", "onnxscript")
    problems.raise_if_any()
