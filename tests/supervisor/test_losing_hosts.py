"""Two hosts in network namespaces, with no directory in common."""

import signal

from tests.launcher import train
from tests.supervisor.recipe import RECIPE, outcome
from tests.support import events, summary, wait_for

IMPATIENT = "fault_tolerance.hang_timeout=3s"


def test_a_lost_host_and_a_cut_link_change_no_bit(network, on_one_host):
    network.leash.allow(150)
    first, second = (network.train(host, IMPATIENT) for host in (0, 1))
    network.wait_for_step(50)
    second.kill()
    second = network.train(1, IMPATIENT)
    network.wait_for_event("recovered")

    # More than once: what Gloo does depends on where in an exchange the cut falls.
    for cuts in (1, 2, 3):
        network.leash.allow(150 + 100 * cuts)
        network.link.cut()
        network.wait_for_event("fault", count=1 + cuts)
        wait_for(lambda cuts=cuts: second.output.count("Lost the first host") == cuts)
        network.link.mend()
        network.wait_for_event("recovered", count=1 + cuts)

    network.leash.allow(None)
    first.ends_with(0)
    second.ends_with(0)
    assert outcome(network.run) == on_one_host
    assert [fault["kind"] for fault in events(network.run, "fault")] == ["host"] * 4
    assert [row["source"] for row in events(network.run, "recovered")] == ["replica"] * 4
    assert summary(network.run)["exact"]
    assert not list(network.homes[1].iterdir())


def test_the_first_host_resumes_and_the_other_joins_again(network, on_one_host):
    network.leash.allow(300)
    first, second = (network.train(host, "checkpoint.every=100") for host in (0, 1))
    network.wait_for_event("checkpoint_saved")
    first.kill()
    network.leash.allow(None)
    network.train(0, "checkpoint.every=100").ends_with(0)

    assert "Lost the first host" in second.ends_with(0)
    assert events(network.run, "resumed")[0]["step"] >= 100
    assert outcome(network.run) == on_one_host


def test_a_reproducible_run_shrinks_and_grows_again(network, tmp_path):
    keys = ["parallel.reproducible=true", "micro_batch_size=8"]
    first, second = (
        network.train(host, *keys, "parallel.workers=2", "steps=100000", IMPATIENT)
        for host in (0, 1)
    )
    network.wait_for_steps(20)
    network.link.cut()
    network.wait_for_event("resized")
    network.wait_for_steps(20)
    network.link.mend()
    network.wait_for_event("resized", count=2)
    network.wait_for_steps(20)
    second.send_signal(signal.SIGTERM)
    for command in (first, second):
        command.ends_with(128 + signal.SIGTERM)
    assert [row["workers"] for row in events(network.run, "resized")] == [2, 4]

    steps = f"steps={summary(network.run)['saved_step'] + 10}"
    train("run_dir=run", steps, cwd=network.homes[0])
    recipe = [word for word in RECIPE if not word.startswith("steps=")]
    train(*recipe, *keys, steps, "run_dir=alone", cwd=tmp_path)
    assert outcome(network.run)[0] == outcome(tmp_path / "alone")[0]


def test_a_host_that_stays_away_ends_the_run_with_its_state_saved(machines):
    second = machines.train(1, "steps=100000")
    wait_for(lambda: "Joining" in second.output)
    first = machines.train(0, "steps=100000", "fault_tolerance.join_timeout=5s")
    machines.wait_for_steps(20)
    second.kill()

    assert "Only 1 of 2 hosts" in first.ends_with(1)
    # The row of a step that the fault came right after is logged on resume.
    assert summary(machines.run)["saved_step"] - machines.step() in (0, 1)
