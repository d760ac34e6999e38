"""The endpoint and the shared folder."""

import contextlib
import http.client
import socket
from urllib.parse import urlsplit

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError

from tests import launcher, support
from tests.injection import Run, fit
from tests.support import wait_for
from trainer.callbacks.prometheus.endpoint import Endpoint
from trainer.schema.callbacks.monitors import PrometheusSpec

AWKWARD = 'a "b"} 1\nforged_total{c="\\é'


def parsed(text):
    return {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}


def scraped(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as client:
        client.request("GET", "/metrics")
        return parsed(client.getresponse().read().decode())


def test_a_live_run_is_scraped_past_silent_clients_and_keeps_its_port(tmp_path):
    words = "steps=200", "callbacks.prometheus.port=auto", "callbacks.prometheus.labels.team=42"
    with Run(tmp_path / "run", *words, leash=0) as run, contextlib.ExitStack() as clients:
        port = urlsplit(run.until(lambda: run.events("serving_metrics"))[0]["url"]).port
        for number in range(40):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(b"GET /met" * (number % 2))
        run.reach(50)
        run.until(lambda: (step := scraped(port).get("train_step")) and step.value >= 50)
        step = scraped(port)["train_step"]
        assert step.value < 200 and step.labels == {"run": str(run.dir), "team": "42"}
        assert scraped(port)["train_faults_total"].value == 0
        sockets = [c for process in run.processes() for c in process.net_connections()]
        assert {c.laddr.ip for c in sockets if c.laddr.port == port} == {"127.0.0.1"}

        second = fit(tmp_path / "second", f"callbacks.prometheus.port={port}", "steps=5", status=2)
        assert "callbacks.prometheus.port" in second.output and "in use" in second.output
        assert not second.dir.exists()
        run.finish()
    assert not (run.dir / "metrics.prom").exists()


def test_a_server_that_is_stopped_or_dead_holds_nothing_up():
    page = b"# padding\n" * 2**15 + b"train_step 7\n"
    others = set(psutil.Process().children())
    with contextlib.closing(Endpoint(0)) as endpoint:
        [server] = set(psutil.Process().children()) - others
        server.suspend()
        for _ in range(3):
            endpoint.publish(page)  # it would never return, if it waited
        server.resume()
        port = urlsplit(endpoint.url).port
        assert wait_for(lambda: endpoint.publish(page) or scraped(port))["train_step"].value == 7
        server.kill()
        wait_for(lambda: server.status() == psutil.STATUS_ZOMBIE)
        endpoint.publish(page)


def test_points_of_a_sweep_share_a_folder_but_no_series_and_labels_stay_text(tmp_path):
    (tmp_path / "recipes").mkdir()
    escaped = AWKWARD.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    recipe = f'callbacks:\n prometheus:\n  dir: {tmp_path}/shared\n  labels:\n   note: "{escaped}"'
    (tmp_path / "recipes" / "watched.yaml").write_text(recipe)
    words = "-m", "+experiment=watched", *support.SMALL, "sink.compile=false", "steps=2,3"
    launcher.fit(tmp_path / "sweep", *words)
    pages = [parsed(path.read_text()) for path in (tmp_path / "shared").iterdir()]
    assert sorted(page["train_step"].value for page in pages) == [2, 3]
    assert len({page["train_step"].labels["run"] for page in pages}) == 2
    for page in pages:
        assert all(name.startswith("train_") for name in page)
        assert {sample.labels["note"] for sample in page.values()} == {AWKWARD}


def test_points_of_a_sweep_cannot_share_a_folder_of_rank_files(tmp_path):
    words = "callbacks.flops.rank_files=true", "callbacks.flops.dir=shared", "steps=2,3"
    printed = launcher.fit(tmp_path / "sweep", "-m", *support.SMALL, *words, status=2)
    assert "callbacks.flops.dir" in printed and "cannot share" in printed


@pytest.mark.parametrize("name", ["run", "rank", "__name__", "1st", "a-b", "é", "a\n"])
def test_a_label_name_that_prometheus_would_misread_is_refused(name):
    with pytest.raises(ValidationError, match="labels"):
        PrometheusSpec(labels={name: "x"})
