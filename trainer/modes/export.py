"""`mode=export`: write a run's model, or convert a file, in the format that `output` ends in."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from trainer.builder.dataset import dataset_for
from trainer.builder.preprocessing_file import load_preprocessing
from trainer.builder.trained import model_for
from trainer.checkpoint.encrypted_text import encrypt_text
from trainer.checkpoint.inputs import KeyFile
from trainer.config.request import Request
from trainer.data import Preprocessing
from trainer.errors import EXIT_DONE, Problems, did_you_mean, refuse
from trainer.export.destination import creating
from trainer.export.onnx_graph import write_onnx
from trainer.export.program import write_program
from trainer.export.weights import PREPROCESSING, write_mindspore, write_safetensors
from trainer.extras import require
from trainer.interchange.sources import WeightSource, open_source, stored_weights
from trainer.interchange.warm_start import load_exactly
from trainer.launch.output import announce, check_output
from trainer.rundir.paths import RunDir
from trainer.schema.run import RunSpec
from trainer.tasks import build_task

_WEIGHTS = {".safetensors": write_safetensors, ".ckpt": write_mindspore}
_GRAPHS = {".onnx": write_onnx, ".pt2": write_program}
_JSON = ".json"


def export(request: Request) -> int:
    spec = request.spec_for_workers()
    assert spec.output is not None
    output = Path(spec.output)
    suffix = output.suffix.lower()
    check_export(request, output)
    if suffix == _JSON:
        text = _preprocessing(spec).model_dump_json(indent=2)
        with creating(output) as file:
            file.write(f"{text}\n".encode())
        announce(output, f"Exported the preprocessing, not encrypted, to {output}")
        return EXIT_DONE
    source = _open(spec)
    if suffix == ".safetensors" and spec.input is None:
        stored = encrypt_text(_preprocessing(spec).model_dump_json(), spec.checkpoint.key_file)
        source = replace(source, metadata=source.metadata | {PREPROCESSING: stored})
    if suffix in _WEIGHTS:
        with creating(output) as file:
            _WEIGHTS[suffix](file, source)
    else:
        preprocessing = _preprocessing(spec)
        model = _model(spec, preprocessing, source)
        with creating(output) as file:
            _GRAPHS[suffix](file, model, preprocessing, spec.checkpoint.key_file)
    announce(output, f"Exported {source.description} to {output}")
    if source.encrypted:
        announce(output, f"note: the source is encrypted, but {output.name} is not.")
    if suffix in _GRAPHS and spec.checkpoint.key_file:
        announce(
            output,
            "note: its preprocessing stays encrypted. output=NAME.json writes that in the clear.",
        )
    return EXIT_DONE


def check_export(request: Request, output: Path) -> None:
    problems = Problems()
    with problems.collect():
        check_format(request.spec, output)
    with problems.collect():
        check_output(request, output)
    problems.raise_if_any()


def check_format(spec: RunSpec, output: Path) -> None:
    problems, suffix = Problems(), output.suffix.lower()
    if suffix not in (suffixes := [*_WEIGHTS, *_GRAPHS, _JSON]):
        hint = did_you_mean(suffix, suffixes)
        problems.add("output", f"Its ending chooses the format: {', '.join(suffixes)}.{hint}")
    if suffix in _GRAPHS and spec.run_dir is None and spec.data.path is None:
        problems.add(
            "input",
            f"A {suffix} file holds the network and its preprocessing too, not only weights.\n"
            "Name them with run_dir=, or with a recipe: +experiment=NAME.",
        )
    if suffix == _JSON and (spec.run_dir is None or spec.input or spec.weights):
        reason = "A .json file takes a run's preprocessing. Give run_dir=, and no input or weights."
        problems.add("output", reason)
    if suffix == ".onnx":
        with problems.collect():
            require("output", "onnx", "onnx", "onnxscript")
    problems.raise_if_any()


def _open(spec: RunSpec) -> WeightSource:
    path = spec.input or spec.run_dir
    assert path is not None
    source = open_source(
        Path(path),
        KeyFile(spec.checkpoint.key_file),
        stored_weights(spec.weights),
        spec.ema.delivered,
    )
    if not source.tensors:
        raise refuse(path, "It holds no tensors.")
    if spec.input is not None:
        return source
    return replace(source, metadata={k: str(v) for k, v in spec.checkpoint.metadata.items()})


def _preprocessing(spec: RunSpec) -> Preprocessing:
    if spec.run_dir is not None:
        return load_preprocessing(RunDir(spec.run_dir), KeyFile(spec.checkpoint.key_file))
    return dataset_for(spec, None).preprocessing


def _model(spec: RunSpec, fitted: Preprocessing, source: WeightSource) -> nn.Module:
    task = build_task(spec.task, fitted.info)
    model = model_for(spec, fitted, task)
    load_exactly(model, source, "run_dir" if spec.input is None else "input")
    return model
