"""MLflow's own server, on the loopback."""

import threading

import pytest

from tests import support
from tests.faults.harness import fit
from tests.recorders.readers import mlflow_run


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Its address, and a switch that makes it refuse every request."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("_MLFLOW_SERVER_FILE_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("_MLFLOW_SERVER_ARTIFACT_ROOT", str(tmp_path / "artifacts"))
    from mlflow.server import app
    from werkzeug.exceptions import ServiceUnavailable
    from werkzeug.serving import make_server

    down = threading.Event()

    def answer(request, respond):
        return (ServiceUnavailable() if down.is_set() else app)(request, respond)

    serving = make_server("127.0.0.1", 0, answer)
    threading.Thread(target=serving.serve_forever, daemon=True).start()
    yield f"127.0.0.1:{serving.port}", down
    serving.shutdown()


@pytest.mark.slow
def test_what_an_outage_missed_is_sent_later_and_the_password_is_kept_nowhere(
    tmp_path, server, monkeypatch
):
    address, down = server

    def launch(steps):
        # Each time, as the server sets it too.
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:swordfish@{address}")
        return fit(tmp_path / "run", f"steps={steps}", "callbacks.mlflow.tags.team=vision")

    run = launch(5).dir
    down.set()
    failed = launch(10)
    assert len(failed.events("callback_failed")) == 1, failed.output
    assert "swordfish" not in failed.output
    down.clear()
    assert not launch(15).events("callback_failed")

    client, found = mlflow_run(f"http://{address}")
    history = client.get_metric_history(found.info.run_id, "train/loss")
    logged = [(row["step"], row["train/loss"]) for row in support.rows(run / "metrics.jsonl")]
    assert [(point.step, point.value) for point in history] == logged
    assert (found.info.status, found.data.tags["team"]) == ("FINISHED", "vision")
    assert not any(b"swordfish" in path.read_bytes() for path in run.rglob("*") if path.is_file())
