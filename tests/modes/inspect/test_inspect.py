import os

import pytest

from tests.interchange.ckpt_bytes import entry, floats, with_crc


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def empty(path):
    path.write_bytes(b"")


def test_a_ckpt_is_listed_and_its_names_stay_text(command, tmp_path):
    name, note = "[red]w\x1b[2J\nverified: x", "a\rb".encode("utf-32-le")
    messages = entry(name, [2], "Float32", floats(1, 2)) + entry("note", [0], "str", note)
    (tmp_path / "a.ckpt").write_bytes(with_crc(messages))
    assert command("mode=inspect", "input=a.ckpt").splitlines()[1:] == [
        r"  [red]w\u001b[2J\nverified: x  F32   [2]",
        "tensors: 1; values: 2",
        "metadata:",
        r"  note: a\rb",
        "verified: the CRC matches",
    ]
    flip(tmp_path / "a.ckpt")
    assert "CRC does not match" in command("mode=inspect", "input=a.ckpt", status=1)


def test_a_run_and_a_checkpoint(command, home):
    before = contents(home)
    printed = command("mode=inspect", "input=run")
    assert all(f"step-{step}: whole state" in printed for step in (10, 20, 30))
    assert "fc2.bias" in printed and "verified: the hash matches" in printed
    assert command("mode=inspect", "run_dir=run") == printed
    assert "checkpoint of step 20" in command("mode=inspect", "input=run", "weights=20")
    printed = command("mode=inspect", "input=run/checkpoints/step-20")
    assert "optimizer/" in printed and "owner: orchard" in printed
    assert contents(home) == before


@pytest.mark.parametrize("harm", [flip, cut, empty, os.unlink])
@pytest.mark.parametrize("pattern", ["manifest.json", "optimizer.*"])
def test_damage_to_an_old_checkpoint_is_named_and_left_alone(command, home, harm, pattern):
    (file,) = (home / "run/checkpoints/step-10").glob(pattern)
    harm(file)
    before = contents(home)
    printed = command("mode=inspect", "input=run", status=1)
    assert f"step-10: DAMAGED: {file.name}" in printed and "step-20: whole state" in printed
    assert file.name in command("mode=inspect", f"input={file.parent}", status=1)
    assert contents(home) == before


@pytest.mark.parametrize("harm", [flip, cut, empty, os.unlink])
@pytest.mark.parametrize("file", ["run/model.safetensors", "secret/model.safetensors.enc"])
def test_damage_to_the_result(command, home, harm, file):
    harm(home / file)
    words = ["mode=inspect", f"input={(home / file).parent}", "checkpoint.key_file=key"]
    assert "result: DAMAGED" in command(*words, status=1)


def test_what_can_be_verified_without_the_key(command, home):
    assert "not decrypted" in command("mode=inspect", "input=secret/checkpoints/step-10")
    printed = command("mode=inspect", "input=secret", status=2)
    assert "step-30: whole state" in printed and "is encrypted" in printed
    assert "fc2.bias" in command("mode=inspect", "input=secret", "checkpoint.key_file=key")
    (home / "key").write_text("ab" * 32)
    printed = command("mode=inspect", "input=secret", "checkpoint.key_file=key", status=2)
    assert "wrong key" in printed and "DAMAGED" not in printed


def test_other_things_are_refused(command, home):
    os.mkfifo(home / "pipe")
    for path, reason in {
        "pipe": "not a regular file",
        "absent": "No such file",
        "fruit.csv": "It is not a run",
        "run/checkpoints": "Name one of its step-N",
    }.items():
        assert reason.lower() in command("mode=inspect", f"input={path}", status=2).lower()
