"""Real servers, on loopback."""

import contextlib
import json
import re
import urllib.error
import urllib.request

import pytest

from tests.launcher import Command


class Server:
    def __init__(self, command):
        self.command = command
        self.url = command.until(lambda: re.search(r"http://\S+\n", command.output))[0].strip()

    def ask(self, path, body=None, headers=None):
        """The status and the JSON. A body of bytes goes as it is."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers or {})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = direct.open(request, timeout=60)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, json.load(response)

    def predict(self, rows):
        status, body = self.ask("/predict", {"rows": rows})
        assert status == 200, body
        return body["rows"]


@pytest.fixture(scope="session")
def serving():
    pytest.importorskip("uvicorn")

    @contextlib.contextmanager
    def serving(run_dir, *words, **options):
        words = "mode=serve", f"run_dir={run_dir}", "serve.port=0", *words
        with Command(*words, cwd=run_dir.parent, **options) as command:
            yield Server(command)

    return serving
