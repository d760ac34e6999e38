"""Tokenizing once, whatever happens to the cache or to the process."""

import errno
import os
import random
import signal
from pathlib import Path

import pytest

from tests.data.corpus.samples import corpus, stream_of, texts, write_shards
from tests.support import wait_for
from trainer.data import confidential
from trainer.data.corpus import token_cache, tokenizing
from trainer.data.corpus.checked_file import CheckedFile, DamagedFileError, paged
from trainer.data.corpus.token_cache import TokenCache
from trainer.data.formats.documents.reading import DocumentFile
from trainer.errors import RunError
from trainer.process.children import ForkedProcess

SHARDS = 6


@pytest.fixture(autouse=True)
def shards(token_folder, monkeypatch):
    monkeypatch.setattr(tokenizing, "_SMALL_RECORDS_BYTES", 0)
    monkeypatch.setattr(tokenizing, "allowed_cores", lambda: 2)
    write_shards("corpus", texts(), SHARDS)


def result():
    dataset = corpus()
    return dataset.preprocessing, stream_of(dataset.train)


def test_any_part_of_a_checked_file_reads_back_and_any_changed_bit_is_noticed(home):
    draw, path = random.Random(0), home / "checked"
    content = draw.randbytes(30_000)
    for _ in range(20):
        path.write_bytes(pages := b"".join(paged("a", content)))
        start, end = sorted(draw.choices(range(len(content) + 1), k=2))
        assert CheckedFile("a", path).read(start, end - start) == content[start:end]
        damaged = bytearray(pages)
        damaged[draw.randrange(len(pages))] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(DamagedFileError):
            CheckedFile("a", path).verify()


def test_only_new_content_is_tokenized(forks):
    expected = result()
    Path("corpus/part-0.jsonl").rename("corpus/part-00.jsonl")
    assert (result(), len(forks)) == (expected, SHARDS)
    write_shards("corpus", texts(5, seed=1), 1)
    corpus(context=5, valid=0.5)
    assert len(forks) == SHARDS + 1


def test_unchanged_files_are_not_read_again_and_changed_ones_are(monkeypatch):
    monkeypatch.setattr(token_cache, "_SETTLED_SECONDS", -1)
    expected, read, stretches = result(), [], DocumentFile.stretches
    monkeypatch.setattr(DocumentFile, "stretches", lambda own: read.append(own) or stretches(own))
    assert (result(), read) == (expected, [])
    path = Path("corpus/part-1.jsonl")
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"a", b"b"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert result() != expected and len(read) == 1


@pytest.mark.parametrize(
    "damage", [lambda b: b[:100] + b"?" + b[101:], lambda b: b[:50], lambda b: b"", None]
)
def test_a_damaged_cache_gives_the_same_tokens(token_folder, monkeypatch, damage):
    monkeypatch.setattr(token_cache, "_SETTLED_SECONDS", -1)
    expected, files = result(), sorted(token_folder.rglob("*.bin"))
    contents = [file.read_bytes() for file in files]
    for at, file in enumerate(files):
        if at % 3:
            file.write_bytes(damage(contents[at]) if damage else contents[at - 1])
    assert result() == expected


def test_damage_during_a_run_is_never_trained_on(token_folder):
    expected, dataset = result(), corpus()
    for file in token_folder.rglob("*.bin"):
        file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(RunError, match="Resume the run"):
        stream_of(dataset.train)
    assert result() == expected


@pytest.mark.parametrize("trouble", ["full", "no folder", "confidential"])
def test_without_a_cache_a_worker_reads_the_same_tokens(home, monkeypatch, trouble):
    expected, write = result()[1], TokenCache._write
    monkeypatch.setenv(
        "TRAIN_CACHE", str(home / ("story.txt" if trouble == "no folder" else "new"))
    )

    def fill_up(cache, name, content):
        if len([*home.glob("new/**/*.bin")]) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(cache, name, content)

    monkeypatch.setattr(TokenCache, "_write", fill_up)
    with confidential(trouble == "confidential"):
        dataset = corpus()
    assert ForkedProcess(lambda: int(stream_of(dataset.train) != expected), keep=[]).wait() == 0
    assert any("cannot be kept" in n for n in dataset.notices) == (trouble != "confidential")
    kept = [path for path in home.glob("new/**/*") if path.is_file() and path.suffix != ".lock"]
    assert len(kept) == (2 if trouble == "full" else 0)


@pytest.mark.parametrize("one_file", [False, True])
def test_a_kill_loses_only_the_shard_in_work(token_folder, forks, monkeypatch, request, one_file):
    if one_file:
        request.getfixturevalue("small_pieces")
        for path in Path("corpus").iterdir():
            path.unlink()
        write_shards("corpus", texts(150), 1)
    monkeypatch.setattr(tokenizing, "allowed_cores", lambda: 1)
    tokenize = tokenizing.tokenize

    def kill_at_the_fourth(*arguments):
        if len(forks) == 4:
            os.kill(os.getppid(), signal.SIGKILL)
        return tokenize(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(tokenizing, "tokenize", kill_at_the_fourth)
        assert ForkedProcess(corpus).wait() == -signal.SIGKILL
    resumed, redone = result(), len(forks)
    monkeypatch.setenv("TRAIN_CACHE", "empty")
    assert result() == resumed
    assert redone == (len(forks) - redone) - 3 > 0


def test_two_launches_at_once_tokenize_once(home, monkeypatch, capfd):
    tokenize, say = tokenizing.tokenize, tokenizing.Progress.say_waiting

    def noted(*arguments):
        wait_for((home / "waiting").exists)
        (home / f"work-{os.getpid()}").touch()
        return tokenize(*arguments)

    monkeypatch.setattr(tokenizing, "tokenize", noted)
    monkeypatch.setattr(
        tokenizing.Progress, "say_waiting", lambda own: say(own) or (home / "waiting").touch()
    )
    launches = [ForkedProcess(lambda: int(not corpus().train)) for _ in range(2)]
    assert [launch.wait() for launch in launches] == [0, 0]
    assert len([*home.glob("work-*")]) == SHARDS
    assert "Waiting for another launch" in capfd.readouterr().err


def test_a_prepared_corpus_keeps_no_file_open_or_mapped(token_folder):
    dataset = corpus()
    stream_of(dataset.train)
    held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    assert str(token_folder) not in "".join([*held, Path("/proc/self/maps").read_text()])


def test_slow_work_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("trainer.data.corpus.progress._SECONDS_BETWEEN_LINES", 0)
    corpus()
    assert capsys.readouterr().err.count("tokenizing data.path") == SHARDS


def test_tokens_that_a_long_run_reads_outlast_those_that_nothing_uses(token_folder):
    corpus(path="story.tx?", valid=0.0)
    unused, running = set(token_folder.rglob("*.bin")), corpus()
    for file in token_folder.rglob("*.bin"):
        os.utime(file, (0, 0))
    tokens = stream_of(running.train)
    write_shards("other", texts(seed=1))
    corpus(path="other")
    assert unused and not unused & set(token_folder.rglob("*.bin"))
    assert stream_of(running.train) == tokens
