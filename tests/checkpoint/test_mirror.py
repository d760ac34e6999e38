"""`checkpoint.mirror`, as a directory and on an S3-compatible server."""

import io
import shutil
import sys
import threading

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from tests.checkpoint.stores import Bench, flip_bit, same, state, tree, write_key
from trainer.checkpoint import checks, mirror
from trainer.checkpoint.mirror import operations
from trainer.checkpoint.mirror import remote as remotes
from trainer.checkpoint.mirror.remote import open_remote, shown
from trainer.checkpoint.result import discard_result, write_result
from trainer.errors import InputError, RunError
from trainer.schema.checkpoint import CheckpointSpec
from trainer.state import Snapshot


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(operations, "RETRY_SECONDS", (0, 0))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "far" / "lost+found").mkdir(parents=True)
    return tmp_path / "far" / "mirror"


@pytest.fixture(params=["directory", "s3"])
def location(request, folder):
    return request.getfixturevalue("s3_url") if request.param == "s3" else str(folder)


def started(path, location, **settings):
    bench = Bench(path, mirror=str(location), **settings)
    bench.run.config.write_text(f"name: {path.name}\n")
    for record in (bench.run.launch, bench.run.preprocessing):
        record.write_text("{}\n")
    bench.run.metrics.write_text('{"step": 1}\n')
    return bench


def recover(bench):
    return mirror.recover(bench.run, bench.spec, bench.emit)


def lose(bench):
    shutil.rmtree(bench.run.path)


def test_a_lost_run_comes_back_whole(tmp_path, location):
    key_file = write_key(tmp_path / "key")
    bench = started(tmp_path / "run", location, keep=2, best=1, key_file=key_file)
    bench.save(1, score=1.0).save(2).save(3).save(4).save(state(4, seed=9))
    write_result(bench.run, bench.spec, state(4).under("model/"), 4, bench.emit)
    before = tree(bench.run.path)
    assert bench.events("mirror_failed") == []
    assert len(open_remote(location).names("checkpoints/step-4")) == 5
    assert open_remote(location).names("checkpoints/step-2") == []
    lose(bench)

    threads = set(threading.enumerate())
    assert recover(bench)
    assert not any("fsspec" in thread.name for thread in set(threading.enumerate()) - threads)
    assert tree(bench.run.path) == before
    assert bench.steps() == [1, 3, 4]
    assert same(bench.restore(), state(4, seed=9))


def test_a_shared_file_is_sent_once(tmp_path, location, monkeypatch):
    bench, sent = started(tmp_path / "run", location, keep=1, deduplicate=True), []
    remote = type(open_remote(location))
    put = remote.put
    monkeypatch.setattr(remote, "put", lambda *args: (sent.append(args[1]), put(*args)))
    for step in (1, 2, 3):
        snapshot = Snapshot(step, {**state(step).tensors, "frozen/w": torch.ones(9)}, {})
        bench.save(snapshot)
    assert len([name for name in sent if "frozen" in name]) == 1
    lose(bench)
    assert recover(bench)
    assert same(bench.restore(), snapshot)


def test_a_failed_transfer_leaves_the_old_file(location):
    class Breaking(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise OSError("the source broke")
            return super().read(size)

    remote = open_remote(location)
    remote.put("config.yaml", io.BytesIO(b"old"))
    with pytest.raises(OSError, match="the source broke"):
        remote.put("config.yaml", Breaking(b"new"))
    assert b"".join(remote.chunks("config.yaml")) == b"old"


def test_a_driver_with_real_folders_works(tmp_path):
    bench = started(tmp_path / "run", f"local://{tmp_path}/mirror", keep=1).save(1).save(2)
    lose(bench)
    assert recover(bench)
    assert (bench.steps(), bench.events("mirror_failed")) == ([2], [])


def test_an_empty_mirror_has_nothing_to_recover(tmp_path, location):
    bench = Bench(tmp_path / "run", mirror=location)
    assert not recover(bench)
    assert tree(bench.run.path) == {}


def test_half_a_line_of_a_live_log_is_not_mirrored(tmp_path, folder):
    bench = started(tmp_path / "run", folder)
    bench.run.metrics.write_text('{"step": 1}\n{"ste')
    bench.save(1)
    assert (folder / "metrics.jsonl").read_text() == '{"step": 1}\n'


def test_with_no_good_checkpoint_of_its_own_a_run_uses_the_mirrors(tmp_path, folder):
    bench = started(tmp_path / "run", folder).save(1, 2)
    flip_bit(bench.file(1))
    flip_bit(bench.file(2))
    flip_bit(folder / bench.file(2, "best").relative_to(bench.run.path))
    assert same(bench.restore(), state(1))
    assert [row["step"] for row in bench.events("checkpoint_damaged")] == [2, 1, 2]


def test_a_mirror_with_only_damage_does_not_start_the_run_over(tmp_path, folder):
    bench = started(tmp_path / "run", folder).save(1)
    (folder / bench.file(1).relative_to(bench.run.path)).unlink()
    lose(bench)
    with pytest.raises(RunError, match="No checkpoint is good"):
        recover(bench)
    assert not bench.run.holds_run()


def test_damage_is_not_mirrored(tmp_path, folder):
    bench = started(tmp_path / "run", folder, keep=1).save(1)
    flip_bit(Bench(bench.run.path, keep=1).save(2).file(2))
    mirror.update(bench.run, bench.spec, bench.emit)
    assert "not mirrored" in bench.events("checkpoint_damaged")[0]["message"]
    lose(bench)
    assert recover(bench)
    assert same(bench.restore(), state(1))


def test_a_checkpoint_that_is_pruned_during_its_upload_still_arrives(tmp_path, folder, monkeypatch):
    bench, remote = started(tmp_path / "run", folder, keep=1), type(open_remote(str(folder)))
    put = remote.put

    def slow_put(self, name, source):
        if name.endswith(".safetensors"):
            Bench(bench.run.path, keep=1).save(2)
        put(self, name, source)

    monkeypatch.setattr(remote, "put", slow_put)
    bench.save(1)
    lose(bench)
    assert recover(bench)
    assert same(bench.restore(), state(1))


def test_a_discarded_result_does_not_come_back(tmp_path, folder):
    bench = started(tmp_path / "run", folder).save(1, pinned=True)
    write_result(bench.run, bench.spec, state(1).under("model/"), 1)
    assert (folder / "model.safetensors").exists()
    discard_result(bench.run)
    bench.save(2)
    assert not (folder / "model.safetensors").exists()


def test_a_brief_outage_is_retried_and_a_long_one_is_a_warning(tmp_path, folder, monkeypatch):
    bench, remote = started(tmp_path / "run", folder), type(open_remote(str(folder)))
    put, outage = remote.put, [2]

    def flaky_put(*arguments):
        if outage[0]:
            outage[0] -= 1
            raise ConnectionError("no route")
        put(*arguments)

    monkeypatch.setattr(remote, "put", flaky_put)
    bench.save(1)
    assert bench.events("mirror_failed") == []
    outage[0] = 3
    bench.save(2, required=True)
    assert "no route" in bench.events("mirror_failed")[0]["message"]
    bench.save(3)
    assert [row["step"] for row in bench.events("checkpoint_mirrored")] == [1, 3, 2]


def test_a_mirror_that_cannot_be_read_is_not_taken_for_empty(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match=r"The mirror .* failed"):
        recover(Bench(tmp_path / "run", mirror=str(tmp_path / "file" / "mirror")))


def test_a_bucket_that_does_not_exist_is_not_taken_for_empty(tmp_path, s3_url):
    with pytest.raises(InputError, match=r"checkpoint\.mirror: The bucket .* does not exist"):
        recover(Bench(tmp_path / "run", mirror=s3_url.replace("s3://", "s3://typo-")))


def test_nor_is_a_bucket_of_another_store(monkeypatch):
    class Buckets(MemoryFileSystem):
        """Like the drivers of GCS and Azure, it says only that a path was not found."""

        root_marker = ""

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("gs://")

        def ls(self, path, detail):
            if path == "closed":
                raise PermissionError(path)
            if path != "bucket":
                raise FileNotFoundError(path)
            return []

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", Buckets)
    assert open_remote("gs://bucket/runs/a").why_unavailable() is None
    assert open_remote("gs://closed/runs/a").why_unavailable() is None
    assert "does not exist" in open_remote("gs://bukcet/runs/a").why_unavailable()


@pytest.mark.parametrize("scheme", ["", "local://"])
@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_nor_is_a_disk_that_is_not_mounted(tmp_path, folder, scheme, mount_point_stays):
    bench = started(tmp_path / "run", f"{scheme}{folder}").save(1)
    disk = folder.parent.rename(tmp_path / "unmounted")
    if mount_point_stays:
        folder.parent.mkdir()
    bench.save(2, required=True)
    assert "not mounted" in bench.events("mirror_failed")[0]["message"]
    assert not folder.exists()
    lose(bench)
    with pytest.raises(InputError, match=r"checkpoint\.mirror: .*not mounted"):
        recover(bench)
    disk.replace(folder.parent)
    assert recover(bench)
    assert same(bench.restore(), state(1))


def test_an_empty_folder_is_a_new_mirror_unless_it_awaits_a_mount(tmp_path, monkeypatch):
    (folder := tmp_path / "far" / "my disk").mkdir(parents=True)
    bench, fstab = Bench(tmp_path / "run", mirror=str(folder)), tmp_path / "fstab"
    monkeypatch.setattr(remotes, "_FSTAB", fstab)
    entry = "nas:/runs {} nfs defaults 0 0\n".format(str(folder).replace(" ", r"\040"))
    fstab.write_text(f"\n#{entry}")
    assert not recover(bench)
    fstab.write_text(entry)
    with pytest.raises(InputError, match="is not mounted"):
        recover(bench)


def test_the_points_of_a_sweep_get_a_folder_by_the_same_rule(tmp_path, folder):
    point = Bench(tmp_path / "run", mirror=str(folder / "seed=0"))
    mirror.claim_for_sweep([point.spec])
    assert not recover(point)
    shutil.rmtree(folder.parent)
    with pytest.raises(InputError, match="not mounted"):
        mirror.claim_for_sweep([point.spec])


def test_another_runs_mirror_is_neither_overwritten_nor_taken_over(tmp_path, folder):
    first = started(tmp_path / "first", folder).save(1)
    before = tree(folder)
    second = started(tmp_path / "second", folder).save(2)
    assert str(first.run.path) in second.events("mirror_failed")[0]["message"]
    with pytest.raises(InputError, match="a mirror of its own"):
        recover(Bench(tmp_path / "third", mirror=str(folder)))
    lose(first)
    with pytest.raises(InputError, match="a mirror of its own"):
        mirror.check_owner(second.run, second.spec, second.emit)
    assert tree(folder) == before


def test_a_run_directory_is_no_mirror(tmp_path):
    other = started(tmp_path / "other", tmp_path / "unused")
    for place, reason in [(other.run.path, "another run"), (tmp_path / "run/in", "would be lost")]:
        bench = started(tmp_path / "run", place)
        with pytest.raises(InputError, match=reason):
            mirror.check_owner(bench.run, bench.spec, bench.emit)


def test_a_moved_run_keeps_its_mirror(tmp_path, folder):
    started(tmp_path / "old", folder).save(1).run.path.rename(tmp_path / "new")
    bench = Bench(tmp_path / "new", mirror=str(folder)).save(2)
    assert [row["step"] for row in bench.events("checkpoint_mirrored")] == [2]


def test_settings_are_checked_together(tmp_path):
    (tmp_path / "file").touch()
    spec = CheckpointSpec(key_file=str(tmp_path / "absent"), mirror=str(tmp_path / "file" / "x"))
    with pytest.raises(InputError) as caught:
        checks.check(spec)
    subjects = [problem.subject for problem in caught.value.problems]
    assert subjects == ["checkpoint.key_file", "checkpoint.mirror"]


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("s33://bucket/run", 'Did you mean "s3"'),
        ("s3://", "names no place"),
        ("memory://run", "cannot keep files"),
        ("s3://bucket/run", r"pip install '\.\[s3\]'"),
    ],
)
def test_a_url_that_cannot_work_is_refused(monkeypatch, url, reason):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    assert "s3" not in fsspec.registry
    with pytest.raises(InputError, match=f"checkpoint.mirror: .*{reason}"):
        checks.check(CheckpointSpec(mirror=url))


def test_a_password_in_a_url_is_not_shown():
    assert shown("sftp://me:p@ss@host/runs/a@1") == "sftp://host/runs/a@1"
