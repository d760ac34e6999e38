"""`make gpu` records what became of each part."""

from benchmarks import gpu


def test_a_part_passes_fails_or_runs_out_of_time(tmp_path):
    (tmp_path / "in.json").write_text('{"speed": 2}')
    passed = gpu.run_part(("json.tool", str(tmp_path / "in.json"), gpu.FIGURES))
    assert (passed["outcome"], passed["figures"]) == ("passed", {"speed": 2})
    failed = gpu.run_part(("no_such_module",))
    assert failed["outcome"] == "failed"
    assert "No module named no_such_module" in failed["output"][-1]
    late = gpu.run_part(("timeit", "import time; time.sleep(600)"), seconds=0.1)
    assert late["outcome"] == "out of time"
