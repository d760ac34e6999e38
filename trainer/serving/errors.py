"""A request that is refused, and the JSON that says why."""

import re
from typing import Any

from trainer.errors import InputError, Problem

_PLACE = re.compile(r'\b(?:row|line) (?P<row>\d+)(?:, column ".*")?$')
_COLUMN = re.compile(r'column "(.*)"$')
_SOURCE = re.compile(r"^<?records>?(, )?")


class RequestError(Exception):
    """A status of 400 or more, with a message in the form that OpenAI's clients read."""

    def __init__(self, status: int, message: str, **details: Any) -> None:
        super().__init__(message)
        self.status, self.details = status, details

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, **self.details}}

    @classmethod
    def of(cls, error: InputError, status: int = 422) -> "RequestError":
        """Word bad input, with the row and the field of each problem that has them."""
        subjects = [_SOURCE.sub("", problem.subject) or "rows" for problem in error.problems]
        lines = (f"{at}: {p.reason}" for at, p in zip(subjects, error.problems, strict=True))
        return cls(status, "\n".join(lines), problems=list(map(_located, error.problems)))


def _located(problem: Problem) -> dict[str, Any]:
    place, column = _PLACE.search(problem.subject), _COLUMN.search(problem.subject)
    row, field = int(place["row"]) if place else None, column[1] if column else None
    return {"row": row, "field": field, "reason": problem.reason}
