"""`POST /predict`: the rows of concurrent requests, answered together."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.data.formats.tables.records import Columns, columns_of
from trainer.data.sources.arrays import InputRows
from trainer.data.spelling import name_key
from trainer.errors import InputError, Problems, RunError, refuse
from trainer.inference.predictor import Predictor, as_records, beside
from trainer.schema.serve import ServeSpec
from trainer.serving.batching import Job
from trainer.serving.errors import RequestError
from trainer.serving.fields import under_names
from trainer.serving.pictures import as_file, picture_fields
from trainer.wording import quoted

_MOST_PROBLEMS = 20
_ARRAY = re.compile(r'array (".*")')


class _Read(NamedTuple):
    """A request's rows, encoded."""

    job: Job
    columns: Columns
    source: InputRows
    notices: list[str]


class RowAnswers:
    """Reads each request by itself, so that none can spoil another, and answers them at once."""

    def __init__(self, predictor: Predictor, spec: ServeSpec) -> None:
        self._predictor, self._spec = predictor, spec
        fitted = predictor.run.preprocessing
        self._pictures = picture_fields(fitted)
        self._needed = fitted.features.names if fitted.features.type == "table" else self._pictures
        self._needed_names = frozenset(self._needed)

    def rows_of(self, body: Any) -> list[dict[str, Any]]:
        """Check the form of a request's body, and return its rows."""
        if not (isinstance(body, dict) and isinstance(body.get("rows"), list)) or len(body) > 1:
            raise RequestError(422, 'Expected {"rows": [{"COLUMN": VALUE, ...}, ...]}.')
        rows: list[Any] = body["rows"]
        if len(rows) > (most := self._spec.max_rows):
            raise RequestError(413, f"{len(rows):,} rows are more than serve.max_rows={most}.")
        problems = Problems()
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, dict):
                problems.add(f"row {number}", "Expected an object of values by column.")
            elif not row.keys() >= self._needed_names:
                rows[number - 1] = given = under_names(row, self._needed)
                for name in (name for name in self._needed if name not in given):
                    reason = "It is absent. For a missing value, send null."
                    problems.add(f"row {number}, column {quoted(name)}", reason)
            if len(problems.found) > _MOST_PROBLEMS:
                break
        problems.raise_if_any()
        return rows

    def answer(self, jobs: list[Job]) -> None:
        """Send each job its response."""
        read = []
        for job in jobs:
            try:
                if self._predictor.run.task.generates or self._predictor.takes_histories:
                    notices: list[str] = []
                    job.send(_response(self._predictor.records(job.given, notices), notices))
                else:
                    read.append(self._read(job))
            except Exception as error:
                job.send(error)
        if read:
            self._answer_together(read)

    def _read(self, job: Job) -> _Read:
        columns, notices = columns_of(job.given), list[str]()
        if self._pictures:
            return _Read(job, columns, self._read_pictures(columns, notices), notices)
        try:
            return _Read(job, columns, self._predictor.read(columns, notices), notices)
        except InputError:
            if self._predictor.takes_arrays:
                self._refuse_first_bad_arrays(job.given)
            raise

    def _refuse_first_bad_arrays(self, rows: list[dict[str, Any]]) -> None:
        """Read the rows one at a time, as the reader of arrays knows no rows."""
        for number, row in enumerate(rows, start=1):
            try:
                self._predictor.read([row], [])
            except InputError as error:
                array = _ARRAY.search((problem := error.problems[0]).subject)
                place = f"row {number}, column {array[1]}" if array else f"row {number}"
                raise refuse(place, problem.reason) from None

    def _read_pictures(self, columns: Columns, notices: list[str]) -> InputRows:
        features = self._predictor.run.preprocessing.features
        # Trained on folders, the reader would take any column that names pictures for the one.
        is_unnamed = features.type == "images" and features.column is None
        with tempfile.TemporaryDirectory(prefix="train-") as scratch:
            files = self._as_files(columns, Path(scratch))
            try:
                found = self._predictor.read(files if is_unnamed else {**columns, **files}, notices)
                source = _joined([found])
            except InputError as error:
                places = {
                    path: f"row {row}, column {quoted(name)}"
                    for name, paths in files.items()
                    for row, path in enumerate(paths, start=1)
                }
                moved = (
                    replace(p, subject=places.get(p.subject, p.subject)) for p in error.problems
                )
                raise InputError(*moved) from None
        source.carried = {name.strip(): [] for name in columns} if is_unnamed else found.carried
        return source

    def _as_files(self, columns: Columns, scratch: Path) -> dict[str, list[str | None]]:
        # Under any spelling of its name that the reader would take, or it could name any file.
        keys = {name_key(name.strip()) for name in self._pictures}
        folder = Path(self._spec.folder) if self._spec.folder else None
        missing = (None, "") if self._predictor.run.preprocessing.features.type == "table" else ()
        return {
            name: [
                None if value in missing else as_file(value, row, name, folder, scratch)
                for row, value in enumerate(values, start=1)
            ]
            for name, values in columns.items()
            if name_key(name.strip()) in keys
        }

    def _answer_together(self, read: list[_Read]) -> None:
        try:
            sources = [each.source for each in read]
            answers = self._predictor.answer(_joined(sources) if read[1:] else sources[0])
        except (InputError, RunError, KeyError, ValueError) as error:
            if len(read) == 1:
                read[0].job.send(error)
            else:  # to find whose rows are at fault
                for each in read:
                    self._answer_together([each])
            return
        start = 0
        for job, columns, source, notices in read:
            rows = slice(start, start := start + len(source))
            own = {name: column[rows] for name, column in answers.items()}
            carried = self._predictor.carried(source)
            job.send(_response(as_records(beside(carried, own, columns)), notices))


def _joined(sources: list[InputRows]) -> InputRows:
    """The rows of all the sources, encoded now."""
    parts = [source.take(slice(None)) for source in sources]
    if any(part.keys() != parts[0].keys() for part in parts):
        raise ValueError("the requests have different fields")
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    lengths = [source.lengths for source in sources if source.lengths is not None]
    return InputRows(
        sources[0].fields,
        lambda rows: {name: array[rows] for name, array in arrays.items()},
        np.concatenate([source.origins for source in sources]),
        {},
        np.concatenate(lengths) if lengths else None,
    )


def _response(rows: list[dict[str, Any]], notices: list[str]) -> dict[str, Any]:
    return {"rows": rows, "notices": notices} if notices else {"rows": rows}
