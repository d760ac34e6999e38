"""Where `output=` may go, in any mode: never in the place of an input, or of a run's own file."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainer.checkpoint.format import manifest
from trainer.config.library import SUFFIXES
from trainer.config.paths import anchored, exists
from trainer.config.request import Request
from trainer.config.saved import SavedRun, read_saved
from trainer.console.screen import Screen
from trainer.errors import InputError, Problems, refuse
from trainer.export.destination import KEY, descriptor_of, writing
from trainer.export.folder import check_folder
from trainer.rundir.paths import SWEEP_MARKER, SWEEP_RESULTS, RunDir
from trainer.schema.data.mix import names_examples
from trainer.schema.run import RunSpec
from trainer.schema.shape import dotted, leaves, shape_at
from trainer.wording import printable

_EXPORT_ON_EXIT = "callbacks.on_request_exit.export"
_OUTPUT_KEYS = ("output", _EXPORT_ON_EXIT)
_MODEL_KEYS = ("input", "model.init_from.path", "model.name", "data.tokenizer")
"""They may name the folder of a model or a tokenizer."""
_STRATEGY_KEYS = ("strategy", "model.init_from.strategy")
# These are read without being named, as labels are beside their inputs.
_ARRAYS_OR_CODE = re.compile(r"(?i).*((\.np[yz]|-ubyte)(\.\w+)?|\.py)")
# No model is loaded from these.
_RESULTS = (".onnx", ".pt2", ".html", ".htm")


def check_output(request: Request, output: Path) -> None:
    """Refuse an output whose writing would do harm."""
    with writing(output):
        descriptor_of(output)  # refuses links that go round in a circle
        if output.is_dir():
            raise refuse(KEY, "A folder has this name. Name a file.")
        for place in (output.parent.resolve() / output.name, output.resolve()):
            if run := _owner(place):
                raise refuse(KEY, f"It would be among the files that {run} keeps. Choose another.")
        if not output.is_file():
            return
        if what := _as_input(request, output):
            raise refuse(KEY, f"It is {what}. Choose another name.")
        if not os.access(output, os.W_OK):
            raise refuse(KEY, "The file is write-protected. Choose another name.")


def check_output_folder(request: Request, output: Path) -> None:
    """Refuse a folder whose writing would do harm."""
    with writing(output):
        descriptor_of(output)
        if run := _owner(output.resolve()):
            raise refuse(KEY, f"It would be among the files that {run} keeps. Choose another.")
        check_folder(output)
        # An earlier export may since have become a run's pretrained model.
        for file in output.rglob("*"):
            if file.is_file() and (what := _as_input(request, file)):
                raise refuse(KEY, f"Its {file.name} is {what}. Choose another name.")


def announce(output: Path, *lines: str) -> None:
    """Report that an output is written: on standard error, if it went to standard output."""
    screen = Screen(sys.stderr if descriptor_of(output) == 1 else None)
    screen.say("\n".join(map(printable, lines)))


def _owner(path: Path) -> Path | None:
    """The run, sweep or checkpoint whose file this is, or will be."""
    for folder in path.parents:
        run = RunDir(folder)
        # A project may have a config.yaml too; a mirror may have nothing but checkpoints.
        is_run = run.launch.is_file() or any(run.checkpoints.glob(f"step-*/{manifest.NAME}"))
        if is_run and any(map(path.is_relative_to, _kept_by(run))):
            return folder
    if path.name == SWEEP_RESULTS and (path.parent / SWEEP_MARKER).exists():
        return path.parent
    stored = manifest.TENSOR_FILE.fullmatch
    if (path.parent / manifest.NAME).is_file() and (
        path.name == manifest.NAME or stored(path.name)
    ):
        return path.parent if any(stored(file.name) for file in path.parent.iterdir()) else None
    return None


def _kept_by(run: RunDir) -> list[Path]:
    named = [path for path in vars(run).values() if path != run.path]
    return [*named, run.path / "mirror.json"]


def _as_input(request: Request, output: Path) -> str | None:
    """In words, which input the file is, under whatever name."""
    status = output.stat()
    for what, file in _inputs(request, output):
        with contextlib.suppress(OSError):
            if os.path.samestat(status, file.stat()):
                return what
    if _ARRAYS_OR_CODE.fullmatch(output.resolve().name) or _is_picture(output):
        return "a picture, an array or Python code, which a run may read"
    # A run does not record the files that its recipes include.
    if output.resolve().suffix in SUFFIXES and request.spec.mode != "check":
        return "a recipe, which only mode=check writes"
    return None


def _inputs(request: Request, output: Path) -> Iterator[tuple[str, Path]]:
    """The files that the command reads, and those that its run was made from."""
    home, saved = request.command.home, _saved_run(request)
    for spec in (request.spec, *([saved.spec] if saved else [])):
        for key, text in _named_paths(spec):
            path = Path(anchored(text, home))
            yield f"the file that {key} names", path
            if key in _STRATEGY_KEYS:
                files = _strategy_files(path)
            elif names_examples(key) or (key == "input" and spec.mode != "export"):
                files = _data_files(path, key) + _documents(spec, path, key)
            else:
                files = _folder_files(path, output, home) if _may_be_folder(key) else []
            yield from ((f"one of the files that {key} reads", file) for file in files)
    recipes = [*request.composition.launch.recipes.values()]
    recipes += request.composition.stack.origins.values()
    if saved and request.spec.run_dir:
        yield from (("a file of the run", f) for f in _run_files(RunDir(request.spec.run_dir)))
    yield from (("one of the recipes", home / recipe) for recipe in dict.fromkeys(recipes))


def _saved_run(request: Request) -> SavedRun | None:
    """The run's saved config, which `mode=report` is composed without."""
    if request.composition.saved is None and request.spec.run_dir:
        with contextlib.suppress(InputError):
            return read_saved(RunDir(request.spec.run_dir))
    return request.composition.saved


def _named_paths(spec: RunSpec) -> Iterator[tuple[str, str]]:
    """The paths in a spec by key, with any text that is given to a user's class."""
    for key, value in leaves(spec.model_dump(mode="json")):
        name = dotted(key)
        if name not in _OUTPUT_KEYS and (shape_at(key).path or _may_be_folder(name)):
            values = value if isinstance(value, list) else [value]
            yield from ((name, text) for text in values if isinstance(text, str) and text)


def _may_be_folder(key: str) -> bool:
    return key in _MODEL_KEYS or ".args." in key


def _data_files(path: Path, key: str) -> list[Path]:
    """The parts of a pattern, or the arrays in a folder or beside a file."""
    if exists(path):
        folder = path if path.is_dir() else path.parent
        return [file for file in folder.glob("*") if _ARRAYS_OR_CODE.fullmatch(file.name)]
    from trainer.data.formats.tables.parts import find_parts

    with contextlib.suppress(InputError):
        return find_parts(path, key)
    return []


def _documents(spec: RunSpec, path: Path, key: str) -> list[Path]:
    """The files of a corpus."""
    if spec.data.type != "text":
        return []
    from trainer.data.formats.documents.files import find_documents

    with contextlib.suppress(InputError):
        return [file for files in find_documents(path, key, []).values() for file in files]
    return []


def _strategy_files(path: Path) -> list[Path]:
    from trainer.interchange.mindspore.ranks.folder import strategy_files

    with contextlib.suppress(InputError, OSError):
        return strategy_files(path)
    return []


def _folder_files(path: Path, output: Path, home: Path) -> list[Path]:
    """The files of a folder that a library or a user's class may read."""
    if not exists(path) or not path.is_dir():
        return []
    of_ranks = list(path.glob("rank_*/*"))
    if RunDir(path).holds_run():
        return [*_run_files(RunDir(path)), *of_ranks]
    if home.resolve().is_relative_to(path.resolve()) or output.suffix.lower() in _RESULTS:
        return of_ranks
    is_inside = output.resolve().is_relative_to(path.resolve())
    return [output] if is_inside else [*path.glob("*"), *of_ranks]


def _run_files(run: RunDir) -> list[Path]:
    return [*_kept_by(run), *run.checkpoints.glob("*/*")]


def _is_picture(path: Path) -> bool:
    """Whether a file's content is a picture. That spares walking folders and tables of paths."""
    from trainer.data.formats.pictures.decode import PictureError, read_header

    with contextlib.suppress(PictureError):
        return bool(read_header(path))
    return False


def check_export(request: Request, output: Path) -> None:
    """Refuse an export whose format is unknown or unusable, or whose writing would do harm."""
    from trainer.export.formats import check_format  # it imports torch

    problems = Problems()
    with problems.collect():
        check_format(request.spec, output)
    with problems.collect():
        (check_output_folder if request.spec.export.format else check_output)(request, output)
    problems.raise_if_any()


def check_export_on_exit(request: Request) -> None:
    """Check `callbacks.on_request_exit.export` now, and not when the run is stopped."""
    on_exit = request.spec.callbacks.on_request_exit
    if on_exit and on_exit.export:
        try:
            check_export(request, Path(on_exit.export))
        except InputError as error:
            raise InputError(
                *(replace(p, subject=_EXPORT_ON_EXIT) for p in error.problems)
            ) from None
