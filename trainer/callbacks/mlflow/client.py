"""MLflow's client, for a server that is busy at times."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

_PAUSES = (0.1, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0)
_BUSY = (429, 503)
# MLflow passes on the status of such an answer only in the words of urllib3.
_STATUS = re.compile(r"too many (\d+) error responses")


class RetryingClient:
    """Repeats a call that got a 429 or a 503: those say that the server did not act on it."""

    def __init__(self, tracking_uri: str | None) -> None:
        self._client = MlflowClient(tracking_uri)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(_call, getattr(self._client, name))


def _call(method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    for pause in _PAUSES:
        try:
            return method(*arguments, **options)
        except MlflowException as error:
            named = _STATUS.search(str(error))
            if (int(named[1]) if named else error.get_http_status_code()) not in _BUSY:
                raise
        time.sleep(pause)
    return method(*arguments, **options)
