"""Which torch `make` puts into a new environment. pip and nvidia-smi are stand-ins."""

import os
import subprocess
import sys
import tomllib
import venv

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

PYTHON = """#!/bin/sh
if [ "$1 $2" = "-m venv" ]; then exec "{real}" -m venv --without-pip "$3"; fi
exec "{real}" "$@"
"""
PIP = """import os, sys
print("pip", *sys.argv[3:])
sys.exit("NO_CPU_BUILD" in os.environ and "+cpu" in sys.argv[-1])
"""


@pytest.fixture
def create(tmp_path):
    """Run the script from a virtual environment. Returns the arguments of each pip install."""
    venv.create(tmp_path / "outer", symlinks=True)
    (packages,) = tmp_path.glob("outer/lib/python*/site-packages")
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "pip.py").write_text(PIP)

    def run(*arguments, torch=None, gpu=False, **env):
        if torch:
            (packages / f"torch-{torch}.dist-info").mkdir()
            metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {torch}\n"
            (packages / f"torch-{torch}.dist-info" / "METADATA").write_text(metadata)
        for name, script in {
            "python": PYTHON.format(real=tmp_path / "outer" / "bin" / "python"),
            "nvidia-smi": f"#!/bin/sh\nexit {0 if gpu else 9}\n",
        }.items():
            (tools / name).write_text(script)
            (tools / name).chmod(0o755)
        env = {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHONPATH": str(tools), **env}
        command = [ROOT / "scripts" / "create-venv", tools / "python", "new env", *arguments]
        lines = subprocess.check_output(command, cwd=tmp_path, env=env, text=True).splitlines()
        return [line.split()[1:] for line in lines if line.startswith("pip ")]

    return run


@pytest.mark.parametrize("version", ["2.11.0", "2.16.1+cu130"])
def test_a_fitting_torch_is_kept_and_can_be_seen(create, tmp_path, version):
    assert create(torch=version, gpu=True) == []
    code = "from importlib.metadata import version; print(version('torch'))"
    seen = subprocess.check_output([tmp_path / "new env/bin/python", "-I", "-c", code], text=True)
    assert seen == f"{version}\n"


def test_a_gpu_gets_the_default_build(create):
    assert create(torch="2.9.1", gpu=True) == [["torch==2.13.*"]]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a separate CPU build")
def test_no_gpu_gets_a_cpu_build_that_the_project_accepts(create):
    cpu_build, fallback = create(NO_CPU_BUILD="1")
    assert cpu_build == ["--no-deps", "torch==2.13.0+cpu"]
    assert fallback == ["torch==2.13.*"]
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (torch,) = (needed for needed in map(Requirement, declared) if needed.name == "torch")
    assert cpu_build[-1].removeprefix("torch==") in torch.specifier


def test_a_named_build_wins(create):
    assert create("./torch.whl", torch="2.13.0") == [["./torch.whl"]]
