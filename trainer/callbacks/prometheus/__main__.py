"""The child process of `Endpoint`. It serves the latest page that it was sent."""

import os
from collections.abc import Iterable
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from trainer.callbacks.prometheus.endpoint import HOST, opening
from trainer.process.children import serve


class _PageServer(Collector):
    def __init__(self) -> None:
        self._page = ""

    def collect(self) -> Iterable[Metric]:
        return text_string_to_metric_families(self._page)

    def answer(self, request: dict[str, Any], emit: object) -> int | None:
        if "page" in request:
            self._page = request["page"]
            return None
        registry = CollectorRegistry()
        registry.register(self)
        with opening(request["port"]):
            return start_http_server(request["port"], HOST, registry)[0].server_port


if __name__ == "__main__":
    # The server prints a traceback for each client that hangs up.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    serve(_PageServer().answer)
