"""Asking a run to stop, and how much it says."""

import json
import signal

import pytest
from safetensors.numpy import load_file

from tests.launcher import PACED, fit, start
from tests.support import SMALL, events, saved_steps, summary, weights

RUN = (*SMALL, "sink.compile=false", "steps=300")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("undisturbed") / "run"
    fit(run_dir, *RUN)
    return weights(run_dir)


def stop(run_dir, *keys, ask, status=75):
    with start(run_dir, *RUN, "steps=1000000", *PACED, *keys) as launch:
        launch.reach(5)
        ask(launch)
        launch.finish(status)
    assert summary(run_dir)["status"] == "stopped"
    assert summary(run_dir)["steps"] == max(saved_steps(run_dir))
    assert not events(run_dir, "fault")
    return summary(run_dir)


def test_a_stop_file_stops_the_run_once(run_dir):
    stopped = stop(run_dir, "parallel.workers=2", ask=lambda _: (run_dir / "STOP").touch())
    assert stopped["reason"] == "the file STOP"
    assert not (run_dir / "STOP").exists()
    (run_dir / "STOP").touch()
    assert "older than this launch" in fit(run_dir, f"steps={stopped['steps'] + 100}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_mindspores_file_stops_it_and_is_stale_afterwards(encoding, run_dir):
    request = run_dir.with_name("exit.json")
    request.write_text('{"GracefulExit": ')
    text = json.dumps({"GracefulExit": 1}) + "\r\n"
    key = "callbacks.on_request_exit.config_file=exit.json"
    stopped = stop(run_dir, key, ask=lambda _: request.write_text(text, encoding))
    fit(run_dir, f"steps={stopped['steps'] + 100}")
    assert len(events(run_dir, "stale_request")) == 1
    assert request.read_text(encoding).strip() == text.strip()


@pytest.mark.parametrize("content", ['{"GracefulExit": 0}', '{"GracefulExit": "1"}', "[1]", "\0"])
def test_any_other_content_is_no_request(content, run_dir, undisturbed):
    with start(run_dir, *RUN, *PACED, "callbacks.on_request_exit.config_file=exit.json") as launch:
        launch.reach(5)
        run_dir.with_name("exit.json").write_text(content)
        launch.finish()
    assert weights(run_dir) == undisturbed


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGXCPU])
def test_a_signal_to_every_process_stops_evaluates_and_exports(number, run_dir):
    keys = "callbacks.on_request_exit={signal:SIGXCPU,evaluate:true,export:net.safetensors}"
    stopped = stop(
        run_dir,
        *(keys, "eval_every=900000"),
        ask=lambda launch: launch.signal_group(number),
        status=128 + number,
    )
    fit(run_dir, "mode=eval", "weights=last", "output=scores.json")
    scores = json.loads(run_dir.with_name("scores.json").read_text())
    assert stopped["metrics"] == pytest.approx(scores)
    fit(run_dir.with_name("short"), *RUN, f"steps={stopped['steps']}")
    exported = load_file(run_dir.with_name("net.safetensors"))
    assert {n: t.tobytes() for n, t in exported.items()} == weights(run_dir.with_name("short"))


def test_verbosity_is_chosen_by_level_and_rank(run_dir):
    said = fit(run_dir, *RUN, "steps=5", "parallel.workers=2", "logging={level:trace,ranks:[1]}")
    assert "[rank 1] steps 2 to 5 took" in said
    assert "[rank 0]" not in said
    said = fit(run_dir, "steps=9", "logging.level=warning", "logging.ranks=all")
    assert said.startswith("Finished after 9 steps")
    timing = json.loads((run_dir / "timing.json").read_text())
    assert min(timing[part] for part in ("starting", "training", "waiting", "saving")) > 0
