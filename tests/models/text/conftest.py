"""Commands in this process, and tiny Hugging Face models in folders."""

import pytest
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.models.text import samples
from trainer.cli import main
from trainer.engine.compile import _refuse_generator_use


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A folder that holds the models `bert`, `gpt2` and `resnet`."""
    folder = tmp_path_factory.mktemp("pretrained")
    samples.save_pretrained(folder)
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working directory, with `story.txt` and `reviews.csv`."""
    samples.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(home, capsys):
    """Runs a command that trains nothing, and returns what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        returned, printed = main.run([*map(str, words)]), capsys.readouterr()
        assert returned == status, printed.err
        return printed.out if status == 0 else " ".join(printed.err.split())

    return run


@pytest.fixture
def graphs(monkeypatch):
    """Has a sink run its traced graphs with no C++ compiler, and lists them."""
    found = []

    def trace(function, operands):
        tensors, structure = tree_flatten(operands)
        flat_function = make_fx(
            lambda *flat: function(tree_unflatten(flat, structure)), tracing_mode="fake"
        )
        found.append(graph := flat_function(*tensors))
        _refuse_generator_use(graph)
        return lambda: graph(*tensors)

    monkeypatch.setattr("trainer.engine.replicated_sink.compile_step", trace)
    return found
