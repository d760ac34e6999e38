"""`trainer.Run` and `trainer.load`. Torch is imported only when a model is opened."""

import html
import json
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from numpy.typing import NDArray
from pyarrow import parquet

from trainer.api.frames import AnyFrame
from trainer.api.process import run_job
from trainer.api.stored import as_data, is_in_memory
from trainer.api.words import Words, quoted_path
from trainer.errors import require_linux
from trainer.report import report_page
from trainer.rundir.files import read_json
from trainer.rundir.paths import RunDir
from trainer.schema.shape import ROOT

if TYPE_CHECKING:
    from trainer.api.model import LoadedModel

StrPath = str | os.PathLike[str]
Record = dict[str, Any]
Prompt = str | Sequence[Mapping[str, Any]]
"""A text, or the messages of a conversation."""

_NOT_FOR = {"eval": ("generate",), "explain": ("generate",), "export": ("generate", "data")}
"""By mode, the groups of keys that `load` takes and that mode would refuse."""


def load(run_dir: StrPath, *words: str, **settings: Any) -> "Run":
    """Open a trained run, or an exported ONNX file, to predict in this process.

    Words and keywords are as for `fit`, with the keys of `mode=predict`: `weights="last"`,
    `device="cpu"`. A run that names code needs it named again, as in `model=MyNet`, or
    `trust_code=True`.
    """
    require_linux()
    (command := Words()).add(words, settings)
    run = Run(run_dir, command)
    run._model()
    return run


class Run:
    """A trained run, from `fit` or `load`. It only reads its directory, and is safe in threads."""

    def __init__(self, run_dir: StrPath, words: Words) -> None:
        self.path = Path(run_dir).expanduser().absolute()
        """The run's directory."""
        self.summary: dict[str, Any] = read_json(RunDir(self.path).summary)
        """Its `summary.json`: `status`, `steps`, `exact` and more. Empty while it trains."""
        self.metrics: dict[str, Any] = self.summary.get("metrics", {})
        """The scores of its result by name, such as `valid/accuracy`."""
        key = "weights" if self.path.suffix.lower() == ".onnx" else "run_dir"
        self._words = Words([f"{key}={quoted_path(self.path)}", *words.words], dict(words.code))
        self._words.find_code_of(RunDir(self.path))
        self._loaded: LoadedModel | None = None
        self._loading = threading.Lock()

    @overload
    def predict(self, data: AnyFrame, /) -> AnyFrame: ...
    @overload
    def predict(self, data: Mapping[str, Any] | NDArray[Any], /) -> dict[str, Any]: ...
    @overload
    def predict(self, data: StrPath | Sequence[Any], /) -> list[Record]: ...
    def predict(self, data: Any, /) -> Any:
        """Answer examples, with the columns of `mode=predict`, in the form that they came in.

        A frame gives a frame of the same library, and one record a record. Records, texts,
        pictures and a path give records. Arrays or columns by name give the same. What was assumed
        in reading is logged as a warning of the logger `trainer`.
        """
        return self._model().predict(data)

    def generate(self, prompt: Prompt, /, **settings: Any) -> str:
        """Have a language model answer or continue. Keywords are the keys of `generate`."""
        return "".join(self.stream(prompt, **settings))

    def stream(self, prompt: Prompt, /, **settings: Any) -> Iterator[str]:
        """Give the text of `generate` in pieces, as it is written."""
        return self._model().stream(prompt, settings)

    def evaluate(self, data: Any = None, /, **settings: Any) -> dict[str, Any]:
        """Score the held-out rows, or labelled `data`, whose metrics are named `input/...`."""
        with tempfile.TemporaryDirectory() as folder:
            self._command("eval", output := Path(folder, "metrics.json"), data, settings)
            metrics: dict[str, Any] = json.loads(output.read_bytes())
        return metrics

    def explain(self, data: Any = None, /, **settings: Any) -> dict[str, float]:
        """Give each column's importance, the greatest first. Keywords are the keys of `explain`."""
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "importance.parquet")
            self._command("explain", output, data, _within("explain", settings))
            found = parquet.ParquetFile(output).read().to_pydict()
        return dict(zip(found["column"], found["importance"], strict=True))

    def export(self, output: StrPath, /, **settings: Any) -> Path:
        """Write the model as `output`'s ending says. Keywords are the keys of `export`."""
        self._command("export", Path(output), None, _within("export", settings))
        return Path(output)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for another process, opens the directory again."""
        return Run, (self.path, Words(self._words.words[1:], self._words.code))

    def __repr__(self) -> str:
        scores = (f"{n}={v:.4g}" for n, v in self.metrics.items() if isinstance(v, float))
        status = filter(None, [self.summary.get("status")])
        return f"<{', '.join([f'Run {str(self.path)!r}', *status, *scores])}>"

    def _repr_html_(self) -> str | None:
        """The report, for a notebook. The frame keeps its styles and script to itself."""
        if not (run := RunDir(self.path)).holds_run():
            return None
        page = html.escape(report_page(run))
        style = "width:100%;height:40em;border:0;resize:vertical"
        frame = f'<iframe title="Report" sandbox="allow-scripts" style="{style}"'
        return f'{frame} srcdoc="{page}"></iframe>'

    def _model(self) -> "LoadedModel":
        with self._loading:
            if self._loaded is None:
                from trainer.api.model import LoadedModel

                self._loaded = LoadedModel(self._words)
            return self._loaded

    def _command(self, mode: str, output: Path, data: Any, settings: Mapping[str, Any]) -> None:
        kept = (w for w in self._words.words if re.split("[.=]", w)[0] not in _NOT_FOR[mode])
        command, in_memory = Words([f"mode={mode}", *kept], dict(self._words.code)), {}
        if is_in_memory(data):
            in_memory["input"] = as_data(data, "input")
        elif data is not None:
            command.add((), {"input": Path(data)})
        command.add((), {**settings, "output": output})
        run_job(mode, command, in_memory, quiet=mode != "export")


def _within(group: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Put the keywords that are keys of `group` in it."""
    own = ROOT.child(group).names
    return {f"{group}.{n}" if n in own else n: value for n, value in settings.items()}
