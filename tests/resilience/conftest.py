import functools

import pytest

from tests.injection import RECIPE, fit


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The directory of a run with these arguments and no fault. Each is trained once."""

    @functools.cache
    def run(*arguments, recipe=RECIPE):
        done = fit(tmp_path_factory.mktemp("undisturbed") / "run", *arguments, recipe=recipe)
        assert not done.faults()
        return done.dir

    return run


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"
