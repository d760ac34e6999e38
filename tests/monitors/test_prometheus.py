"""The endpoint and the shared folder."""

import contextlib
import http.client
import socket
from urllib.parse import urlsplit

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError

from tests.faults.harness import Run, fit
from tests.training import launcher
from trainer.callbacks.prometheus.endpoint import Endpoint
from trainer.spec.callbacks.monitors import PrometheusSpec

AWKWARD = 'a "b"} 1\nforged_total{c="\\é'


def parsed(text):
    return {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as client:
        client.request("GET", path)
        response = client.getresponse()
        return response.status, response.read().decode()


def test_a_live_run_is_scraped_past_silent_clients_and_keeps_its_port(tmp_path):
    words = "steps=200", "callbacks.prometheus.port=auto", "callbacks.prometheus.labels.team=42"
    with Run(tmp_path / "run", *words, leash=0) as run, contextlib.ExitStack() as clients:
        port = urlsplit(run.until(lambda: run.events("serving_metrics"))[0]["url"]).port
        for number in range(40):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(b"GET /met" * (number % 2))
        run.reach(50)
        status, text = get(port, "/metrics")
        step = parsed(text)["train_step"]
        assert status == 200 and 50 <= step.value < 200
        assert step.labels == {"run": str(run.dir), "team": "42"}
        assert get(port, "/config.yaml")[0] == 404
        [listener] = [c for c in psutil.Process(run.pid).net_connections() if c.status == "LISTEN"]
        assert listener.laddr.ip == "127.0.0.1"

        second = fit(tmp_path / "second", f"callbacks.prometheus.port={port}", "steps=5", status=2)
        assert "callbacks.prometheus.port" in second.output and "in use" in second.output
        assert not second.dir.exists()
        run.finish()
    assert not (run.dir / "metrics.prom").exists()


def test_a_client_that_does_not_read_holds_nothing_up():
    page = b"# padding\n" * 2**21
    with contextlib.closing(Endpoint(0)) as endpoint:
        address = "127.0.0.1", urlsplit(endpoint.url).port
        with socket.create_connection(address) as client:
            client.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
            endpoint.serve(lambda: page)  # it would never return, if it waited
            received = bytearray()
            while chunk := client.recv(2**20):
                received += chunk
                endpoint.serve(lambda: b"")
    assert received.endswith(b"\r\n\r\n" + page)


def test_points_of_a_sweep_share_a_folder_but_no_series_and_labels_stay_text(tmp_path):
    (tmp_path / "recipes").mkdir()
    escaped = AWKWARD.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    recipe = f'callbacks:\n prometheus:\n  dir: {tmp_path}/shared\n  labels:\n   note: "{escaped}"'
    (tmp_path / "recipes" / "watched.yaml").write_text(recipe)
    words = "-m", "+experiment=watched", *launcher.SMALL, "sink.compile=false", "steps=2,3"
    launcher.fit(tmp_path / "sweep", *words)
    pages = [parsed(path.read_text()) for path in (tmp_path / "shared").iterdir()]
    assert sorted(page["train_step"].value for page in pages) == [2, 3]
    assert len({page["train_step"].labels["run"] for page in pages}) == 2
    for page in pages:
        assert all(name.startswith("train_") for name in page)
        assert {sample.labels["note"] for sample in page.values()} == {AWKWARD}


def test_points_of_a_sweep_cannot_share_a_folder_of_rank_files(tmp_path):
    words = "callbacks.flops.rank_files=true", "callbacks.flops.dir=shared", "steps=2,3"
    printed = launcher.fit(tmp_path / "sweep", "-m", *launcher.SMALL, *words, status=2)
    assert "callbacks.flops.dir" in printed and "cannot share" in printed


@pytest.mark.parametrize("name", ["run", "rank", "__name__", "1st", "a-b", "é", "a\n"])
def test_a_label_name_that_prometheus_would_misread_is_refused(name):
    with pytest.raises(ValidationError, match="labels"):
        PrometheusSpec(labels={name: "x"})
