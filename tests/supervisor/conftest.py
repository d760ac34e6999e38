import signal

import pytest

from tests.launcher import train
from tests.supervisor.machines import Machines, linked_namespaces
from tests.supervisor.recipe import RECIPE, outcome


@pytest.fixture(autouse=True)
def _clean_up_when_terminated():
    """Namespaces and hosts would outlive a pytest that SIGTERM ended on the spot."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    yield
    signal.signal(signal.SIGTERM, previous)


@pytest.fixture
def machines(tmp_path):
    """Two hosts that share this machine's loopback."""
    with Machines(tmp_path) as both:
        yield both


@pytest.fixture
def network(tmp_path):
    """Two hosts, each in a network namespace of its own, with a cable between them."""
    with linked_namespaces() as link, Machines(tmp_path, link) as both:
        yield both


@pytest.fixture(scope="session")
def on_one_host(tmp_path_factory):
    """The weights and the log of the recipe, undisturbed, with two workers on one host."""
    home = tmp_path_factory.mktemp("one-host")
    train(*RECIPE, "parallel.workers=2", "run_dir=run", cwd=home)
    return outcome(home / "run")
