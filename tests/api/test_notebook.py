"""The manual's notebook, in a real kernel."""

import json
import shutil
import sys
from contextlib import contextmanager

import nbformat
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from tests.support import ROOT, events, summary, weights


@contextmanager
def kernel_in(folder):
    (spec := folder / "kernels" / "own").mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    env = {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython")}
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "own", "env": env}))
    manager = KernelManager(
        kernel_name="own",
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(spec.parent)]),
        connection_file=str(folder / "connection.json"),
    )
    manager.start_kernel(cwd=folder)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_it_trains_is_interrupted_resumes_and_predicts(tmp_path):
    shutil.copytree(ROOT / "recipes" / "data", tmp_path / "recipes" / "data")
    cells = nbformat.read(ROOT / "docs" / "python.ipynb", as_version=4).cells
    *setup, first, second, predict = (cell.source for cell in cells if cell.cell_type == "code")
    with kernel_in(home := tmp_path / "docs") as (manager, client):

        def execute(source, interrupt_at=None):
            shown = {"text": ""}

            def receive(message):
                nonlocal interrupt_at
                shown["text"] += message["content"].get("text", "")
                shown.update(message["content"].get("data", {}))
                if interrupt_at and interrupt_at in shown["text"]:
                    interrupt_at = manager.interrupt_kernel()

            reply = client.execute_interactive(
                source, output_hook=receive, timeout=300, stop_on_error=False
            )
            return shown | reply["content"]

        for source in setup:
            assert execute(source)["status"] == "ok"
        execute("import torch; torch.set_num_threads(2); torch.randn(600, 600).square().sum()")
        stopped = execute(first, interrupt_at="  epoch ")
        assert stopped.get("ename") == "KeyboardInterrupt", stopped
        saved = summary(run := home / "runs" / "notebook")
        assert saved["status"] == "stopped" and "Stopped by" in stopped["text"]
        assert "srcdoc" in execute(second)["text/html"]
        assert float(execute(f"{predict}.item()")["text/plain"]) > 0.95
        assert execute("torch.get_num_threads()")["text/plain"] == "2"
        assert execute(first.replace("runs/notebook", "runs/whole"))["status"] == "ok"
    assert 0 < events(run, "resumed")[0]["step"] == saved["steps"] < summary(run)["steps"]
    assert weights(run) == weights(home / "runs" / "whole")
    assert not any(b"cloudpickle" in f.read_bytes() for f in run.rglob("*") if f.is_file())
