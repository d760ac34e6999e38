"""A run's model in the caller's process: from Python's values to answers of the same form."""

import logging
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationError

from trainer.api.frames import (
    are_columns,
    columns_of_frame,
    is_array,
    is_frame,
    is_of,
    is_series,
    like,
    values_of,
)
from trainer.api.words import Words
from trainer.config.request import load_request
from trainer.data.columns.text_pairs import LONE_TEXT
from trainer.data.formats.arrays.files import as_ndarray
from trainer.data.formats.chat_table import template_columns
from trainer.data.formats.tables.records import RECORDS, Columns, as_table, columns_of
from trainer.data.formats.tagged_words import TOKENS
from trainer.data.spelling import name_key
from trainer.errors import InputError, Problem, did_you_mean, refuse
from trainer.inference.opening import open_as_guest
from trainer.inference.prediction_masks import mask_array
from trainer.inference.predictor import Predictor, as_records, beside
from trainer.inference.prompt_files import prompt_notices, read_prompts, text_as_prompt
from trainer.plugins import providing
from trainer.schema.generate import GenerateSpec
from trainer.wording import listing, printable

_LOG = logging.getLogger("trainer")
_NOT_FOR_LOAD = {"mode", "input", "prompt", "held_out", "output"}
_CHANNELS = (1, 3, 4)
_OPENING = threading.Lock()
"""Building a model borrows torch's generator and default type, which all threads share."""


class LoadedModel:
    """Does the work of `Run.predict` and `Run.stream`."""

    def __init__(self, words: Words) -> None:
        typed = {word.lstrip("+").partition("=")[0] for word in words.words}
        if idle := sorted(typed & _NOT_FOR_LOAD):
            raise refuse(idle[0], "load only opens a run. Leave it out.")
        with providing(words.code):
            # The rows come later. Any `input` says that the run's own data is not needed.
            request = load_request(["mode=predict", "input=.", *words.words])
            try:
                with _OPENING, _float32_by_default():
                    self._run = open_as_guest(request)
            except InputError as error:
                raise InputError(*request.located(error.problems)) from None
        _log(request.notices)
        self._predictor = Predictor(self._run)
        self._features = self._run.preprocessing.features

    def predict(self, data: Any) -> Any:
        if self._predictor.takes_histories and not isinstance(data, str | os.PathLike):
            return self._of_history(data)
        if isinstance(data, Mapping):
            return self._of_mapping(data)
        if isinstance(data, str | os.PathLike):
            return self._of_text_or_path(data)
        if is_array(data) and getattr(data.dtype, "kind", "") not in ("O", "U", "T"):
            return self._of_array(data)
        if is_frame(data):
            return like(data, self._columns(given := columns_of_frame(data)), given)
        if is_of(data, "pandas", "Series") and self._is_row(data.index):
            return type(data)(self._of_record(data.to_dict()), name=data.name)
        if is_series(data):
            given = {self._lone_column(): values_of(data)}
            return like(data, self._columns(given), given)
        if isinstance(data, Image.Image):
            return self.predict([data])[0]
        if isinstance(data, bytes) or not hasattr(data, "__iter__"):
            reason = "Give a frame, records, arrays, texts or a path"
            raise refuse("input", f"{reason}, and not a {type(data).__name__}.")
        if not (items := list(data)):
            return []
        if isinstance(items[0], Mapping):
            return as_records(self._columns(columns_of(items)))
        if self._features.type == "images" and not isinstance(items[0], str | os.PathLike):
            return as_records(beside({}, self._of_pictures(items), {}))
        if self._features.type == "tagged" and not isinstance(items[0], str):
            return as_records(self._columns({"tokens": items}))
        name = "messages" if self._run.task.generates and isinstance(items[0], list) else None
        return as_records(self._columns({name or self._lone_column(): items}))

    def stream(self, given: Any, settings: Mapping[str, Any]) -> Iterator[str]:
        run, notices = self._run, list[str]()
        if not run.task.generates:
            raise refuse("prompt", "It is for a language model. This one answers by predict.")
        _check_prompt(given)
        spec = run.spec.model_copy(update={"generate": _generating(run.spec.generate, settings)})
        with self._predictor.writing:
            writer = run.writer
            if isinstance(given, str):
                prompt = text_as_prompt(given, "prompt", spec, writer.prompter)
            else:
                rows = as_table({"messages": [given]})
                found = read_prompts(rows, spec, run.preprocessing, writer.prompter, notices)
                (prompt,) = found.prompts
        _log(notices + prompt_notices([prompt], writer, spec.generate.tokens))
        return self._pieces(writer.stream(prompt, spec.generate))

    def _pieces(self, answers: Iterator[Any]) -> Iterator[str]:
        while True:
            with self._predictor.writing:  # not between pieces: the caller may never ask for more
                if (answer := next(answers, None)) is None:
                    return
            yield answer.text

    def _answers(self, given: Path | Columns) -> tuple[Mapping[str, list[Any]], dict[str, Any]]:
        carried, answers = self._predictor.predict(given, notices := list[str]())
        _log(notices)
        if (target := self._run.task.data.target) and target.masks:
            answers["prediction"] = [mask_array(url) for url in answers["prediction"]]
        return carried, answers

    def _columns(self, given: Columns) -> dict[str, Any]:
        return beside(*self._answers(given), given)

    def _of_history(self, data: Any) -> Any:
        """Forecast from a frame, columns or records. Times and ids keep their types."""
        if is_frame(data):
            given = columns_of_frame(data)
        elif isinstance(data, Mapping) and are_columns(data):
            given = {str(name): values_of(each) for name, each in data.items()}
        elif isinstance(data, list | tuple):
            given = columns_of(data)
        else:
            reason = "A forecast needs a history with its times. Give a frame, columns or records."
            raise refuse("input", reason)
        columns = self._columns(given)
        if is_frame(data):
            return like(data, columns, {}, same_rows=False)
        return columns if isinstance(data, Mapping) else as_records(columns)

    def _of_mapping(self, data: Mapping[Any, Any]) -> dict[str, Any]:
        """Arrays or columns by name give the same. Anything else is one record."""
        if self._predictor.takes_arrays:
            if self._are_batches(data):
                return _as_arrays(self._answers(data)[1])
        elif are_columns(data) and not any(self._is_one_value(*item) for item in data.items()):
            return self._columns({str(name): values_of(each) for name, each in data.items()})
        return self._of_record(data)

    def _of_record(self, record: Mapping[Any, Any]) -> dict[str, Any]:
        return as_records(self._columns({str(name): [each] for name, each in record.items()}))[0]

    def _is_one_value(self, name: object, items: Any) -> bool:
        """Whether a sequence is one conversation or one vector, and not a column."""
        first, features = next(iter(items), None), self._features
        encoders = features.encoders if features.type == "table" else []
        vectors = {name_key(each.column) for each in encoders if each.type == "vector"}
        if features.type == "tagged":  # the words of one sentence, unless they are texts
            return name != "text" and isinstance(first, str)
        if name_key(str(name)) in vectors:
            return not isinstance(first, str | list | tuple) and getattr(first, "ndim", 0) == 0
        return self._run.task.generates and isinstance(first, Mapping)

    def _are_batches(self, arrays: Mapping[Any, Any]) -> bool:
        """Whether the arrays have an axis of examples."""
        fields = self._features.fields
        lone = next(iter(fields.values())) if len(fields) == len(arrays) == 1 else None
        known = ((fields.get(name, lone), each) for name, each in arrays.items())
        return all(
            as_ndarray(each, RECORDS).ndim != len(field.shape) for field, each in known if field
        )

    def _of_text_or_path(self, data: str | os.PathLike[str]) -> list[dict[str, Any]]:
        features = self._features
        kinds = [each.type for each in features.encoders] if features.type == "table" else None
        of_texts = ("text", "text_pairs", "chat", "tagged", "seq2seq")
        if isinstance(data, str) and (features.type in of_texts or kinds == ["words"]):
            # A text may come from anybody, so it is never looked for as a file.
            reason = "A string may be a text or a file's name. Give [text], or pathlib.Path(name)."
            raise refuse("input", reason)
        return as_records(beside(*self._answers(Path(data).expanduser()), {}))

    def _of_array(self, data: Any) -> dict[str, Any]:
        if self._features.type == "images":
            pictures = as_ndarray(data, RECORDS)
            if pictures.ndim == 3 and pictures.shape[-1] in _CHANNELS:
                reason = f"Of shape {list(pictures.shape)}, it is one picture. Give [picture]."
                raise refuse("input", reason)
            return _as_arrays(self._of_pictures(list(pictures)))
        return _as_arrays(self._answers({self._lone_column(): data})[1])

    def _of_pictures(self, pictures: list[Any]) -> dict[str, Any]:
        """Answer pictures in memory as the lossless files of them, to be decoded as any other."""
        with tempfile.TemporaryDirectory(prefix="train-") as folder:
            paths = [Path(folder, f"{at}.png") for at in range(len(pictures))]
            for at, (picture, path) in enumerate(zip(pictures, paths, strict=True)):
                _save_picture(picture, path, f"{RECORDS}, index {at}")
            return self._answers({self._lone_column(): paths})[1]

    def _is_row(self, index: Any) -> bool:
        """Whether a Series with this index is a frame's row, and not a column."""
        features, others = self._features, []
        if features.type == "tagged":
            others = [features.column, *TOKENS]
        elif features.type == "text_pairs":
            others = features.columns[:2]
        elif features.type == "seq2seq" and features.prompt:
            others = template_columns(features.prompt) or [features.prompt]
        return all(name in index for name in self._names()) or any(n in index for n in others)

    def _names(self) -> list[str]:
        """The names of the model's inputs."""
        features = self._features
        if self._run.task.generates:
            return ["prompt"]
        if features.type == "tagged":
            return ["text"]
        if features.type == "text_pairs":
            return [LONE_TEXT]
        if features.type == "text" or features.type == "images":
            return [features.column or "path"]
        return features.names if features.type == "table" else list(features.fields)

    def _lone_column(self) -> str:
        """The name of the model's only input, for values that come with none."""
        if len(names := self._names()) > 1:
            kind = "a frame or records" if self._features.type == "table" else "arrays by name"
            raise refuse("input", f"The model takes {listing(names)}. Give {kind}.")
        return names[0]


def _check_prompt(given: object) -> None:
    if not isinstance(given, str | list | tuple):
        reason = f"Give a text or a list of messages, and not a {type(given).__name__}."
        raise refuse("prompt", reason)
    # A file's last answer is left out. Here it would be meant as the start of the new one.
    if given and isinstance(last := given[-1], Mapping) and last.get("role") == "assistant":
        raise refuse("prompt", "The last message is the assistant's. End with the one to answer.")


def _save_picture(picture: Any, path: Path, place: str) -> None:
    try:
        if not isinstance(picture, Image.Image):
            pixels = as_ndarray(picture, place)
            if pixels.dtype != np.uint8 or pixels.ndim < 2:
                raise TypeError(f"it is {pixels.dtype.name} {list(pixels.shape)}")
            picture = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
        picture = picture.convert("RGB") if picture.mode in ("CMYK", "YCbCr") else picture
        picture.save(path, compress_level=0, exif=picture.getexif())
    except (TypeError, ValueError, OSError) as error:
        reason = "Expected a picture of Pillow's, or uint8 as [height, width, channels]"
        raise refuse(place, f"{reason}: {error}.") from None


def _as_arrays(answers: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(column) for name, column in answers.items()}


def _generating(spec: GenerateSpec, settings: Mapping[str, Any]) -> GenerateSpec:
    try:
        return GenerateSpec.model_validate({**dict(spec), **settings})
    except ValidationError as error:
        faults = {str(fault["loc"][0]): fault["msg"] for fault in error.errors()}
    known = GenerateSpec.model_fields
    raise InputError(
        *(
            Problem(
                f"generate.{name}",
                f"{fault}." if name in known else f"No such key.{did_you_mean(name, known)}",
            )
            for name, fault in faults.items()
        )
    )


@contextmanager
def _float32_by_default() -> Iterator[None]:
    own = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(own)


def _log(notices: list[str]) -> None:
    for notice in notices:
        _LOG.warning("note: %s", printable(notice))
