"""MLflow's own server, on the loopback."""

import itertools
import threading
from pathlib import Path

import pytest

from tests import support
from tests.callbacks.recorders.readers import mlflow_run
from tests.injection import fit


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Its address, and a list of functions that may answer a request with an error's status."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("_MLFLOW_SERVER_FILE_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", str(tmp_path / "artifacts"))
    from mlflow.server import app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Response

    refusals = []

    def answer(request, respond):
        status = refusals and refusals[0](request["PATH_INFO"])
        return (Response(status=status) if status else app)(request, respond)

    serving = make_server("127.0.0.1", 0, answer)
    threading.Thread(target=serving.serve_forever, daemon=True).start()
    yield f"127.0.0.1:{serving.port}", refusals
    serving.shutdown()


def test_a_busy_server_gets_the_whole_run_once_and_no_password(tmp_path, server):
    address, refusals = server
    statuses, gateway = itertools.cycle([429, None, None, 503, None, None]), [502]

    def refuse(path):
        # Only the last update sets a tag of its own.
        return gateway.pop() if gateway and path.endswith("/set-tag") else next(statuses)

    refusals.append(refuse)
    words = f"callbacks.mlflow.tracking_uri=http://me:swordfish@{address}", "steps=5"
    run = fit(tmp_path / "run", *words, "checkpoint.metadata.source=sftp://me:swordfish@nas/a")
    assert not run.events("callback_failed") and not gateway

    refusals.clear()
    client, found = mlflow_run(f"http://{address}")
    assert found.info.status == "FINISHED"
    history = client.get_metric_history(found.info.run_id, "train/loss")
    assert [point.step for point in history] == [1, 2, 3, 4, 5]
    files = filter(Path.is_file, tmp_path.rglob("*"))
    assert [path for path in files if b"swordfish" in path.read_bytes()] == []


@pytest.mark.slow
def test_what_an_outage_missed_is_sent_later_and_the_password_is_kept_nowhere(
    tmp_path, server, monkeypatch
):
    address, refusals = server

    def launch(steps):
        # Each time, as the server sets it too.
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:swordfish@{address}")
        return fit(tmp_path / "run", f"steps={steps}", "callbacks.mlflow.tags.team=vision")

    run = launch(5).dir
    refusals.append(lambda path: 502)
    failed = launch(10)
    assert len(failed.events("callback_failed")) == 1, failed.output
    assert "swordfish" not in failed.output
    refusals.clear()
    assert not launch(15).events("callback_failed")

    client, found = mlflow_run(f"http://{address}")
    history = client.get_metric_history(found.info.run_id, "train/loss")
    logged = [(row["step"], row["train/loss"]) for row in support.rows(run / "metrics.jsonl")]
    assert [(point.step, point.value) for point in history] == logged
    assert (found.info.status, found.data.tags["team"]) == ("FINISHED", "vision")
    assert not any(b"swordfish" in path.read_bytes() for path in run.rglob("*") if path.is_file())
