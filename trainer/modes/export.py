"""`mode=export`: write a run's model, or convert a file, as a folder or by `output`'s ending."""

from dataclasses import replace
from pathlib import Path

from trainer.builder.dataset import dataset_for
from trainer.builder.threshold import decided_preprocessing, with_threshold
from trainer.builder.trained import model_for
from trainer.checkpoint.encrypted_text import encrypt_text
from trainer.checkpoint.inputs import KeyFile
from trainer.checkpoint.result import PREPROCESSING
from trainer.config.output import announce, check_export
from trainer.config.request import Request
from trainer.data import Preprocessing
from trainer.errors import EXIT_DONE, refuse
from trainer.export.destination import creating
from trainer.export.formats import GRAPH_FORMATS, JSON, WEIGHT_FORMATS
from trainer.export.huggingface import write_folder
from trainer.export.program import Exportable
from trainer.interchange.mindspore.ranks.strategy import StrategyPath
from trainer.interchange.sources import WeightSource, open_source, stored_weights
from trainer.interchange.warm_start import load_exactly
from trainer.launch.default_folds import with_default_folds
from trainer.schema.run import RunSpec
from trainer.tasks import build_task


def export(request: Request) -> int:
    spec = request.spec_for_workers()
    assert spec.output is not None
    output = Path(spec.output)
    suffix = output.suffix.lower()
    check_export(request, output)
    if suffix == JSON:
        text = _preprocessing(spec).model_dump_json(indent=2)
        with creating(output) as file:
            file.write(f"{text}\n".encode())
        announce(output, f"Exported the preprocessing, not encrypted, to {output}")
        return EXIT_DONE
    source = _open(spec)
    if suffix in GRAPH_FORMATS and spec.run_dir is None:  # the network that the config would train
        spec = with_default_folds(request, dataset_for(spec, None))[0].spec_for_workers()
    if suffix == ".safetensors" and spec.input is None:
        stored = encrypt_text(_preprocessing(spec).model_dump_json(), spec.checkpoint.key_file)
        source = replace(source, metadata=source.metadata | {PREPROCESSING: stored})
    notes = []
    if spec.export.format:
        notes = write_folder(output, spec, _preprocessing(spec), source.tensors)
    elif suffix in WEIGHT_FORMATS:
        with creating(output) as file:
            WEIGHT_FORMATS[suffix](file, source)
    else:
        trained = _with_weights(spec, source)
        with creating(output) as file:
            GRAPH_FORMATS[suffix](file, trained)
    announce(output, f"Exported {source.description} to {output}", *(f"note: {n}" for n in notes))
    if source.encrypted:
        announce(output, f"note: the source is encrypted, but {output.name} is not.")
    if suffix in GRAPH_FORMATS and spec.checkpoint.key_file:
        announce(
            output,
            "note: its preprocessing stays encrypted. output=NAME.json writes that in the clear.",
        )
    return EXIT_DONE


def _open(spec: RunSpec) -> WeightSource:
    path = spec.input or spec.run_dir
    assert path is not None
    source = open_source(
        Path(path),
        KeyFile(spec.checkpoint.key_file),
        stored_weights(spec.weights),
        spec.ema.delivered,
        StrategyPath(spec.strategy),
    )
    if not source.tensors:
        raise refuse(path, "It holds no tensors.")
    if spec.input is not None:
        return source
    return replace(source, metadata={k: str(v) for k, v in spec.checkpoint.metadata.items()})


def _preprocessing(spec: RunSpec) -> Preprocessing:
    if spec.run_dir is not None:
        return decided_preprocessing(spec)
    return with_threshold(spec, dataset_for(spec, None).preprocessing)


def _with_weights(spec: RunSpec, source: WeightSource) -> Exportable:
    fitted = _preprocessing(spec)
    task = build_task(spec.task, fitted.info)
    model = model_for(spec, fitted, task)
    load_exactly(model, source, "run_dir" if spec.input is None else "input")
    return Exportable(spec, model, task, fitted)
