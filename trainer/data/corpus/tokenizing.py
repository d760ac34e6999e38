"""Tokenizes the files of a corpus in several processes, but for what the cache has already.

This process reads the files and cuts them into chunks, which are known by their content. A fork
parses and tokenizes each. So one huge file is as parallel, and as resumable, as many small ones.
"""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainer.data.columns.tokenizers import Pretrained
from trainer.data.corpus.checked_file import CheckedFile, DamagedFileError
from trainer.data.corpus.progress import Progress
from trainer.data.corpus.token_cache import TokenCache, name_of, stamp_of
from trainer.data.corpus.token_file import DocumentTokenizer, TokenFile, tokenize
from trainer.data.formats.documents.files import is_named_as_records
from trainer.data.formats.documents.reading import DocumentFile
from trainer.data.formats.documents.stretches import Stretch
from trainer.data.formats.unpack import reading
from trainer.data.memory import available_memory
from trainer.errors import EXIT_BAD_INPUT, EXIT_DONE, InputError, Problem, RunError
from trainer.process.children import ForkedProcess
from trainer.runtime.cores import allowed_cores
from trainer.schema.data import TextSpec
from trainer.wording import headline, printable

CHUNK_BYTES = 6 * 2**20
"""A chunk ends with the stretch that takes it past this."""
_MEMORY_PER_PROCESS = 2**28
# Smaller files are tokenized together, as each would cost more in its fork than in its text.
_SMALL_RECORDS_BYTES = 2**16
_SMALL_TEXT_BYTES = 2**20
_MOST_NOTICES = 5


@dataclass
class _Shard:
    """A file, or several small ones, and what it has become so far."""

    paths: list[Path] = field(default_factory=list)
    size: int = 0
    memo: str | None = None
    """The name under which its chunks are remembered, for as long as no file of it changes."""
    notices: list[str] = field(default_factory=list)
    chunks: list[TokenFile] = field(default_factory=list)


@dataclass
class _Chunk:
    name: str
    shard: _Shard
    size: int
    """Its share of the shard's bytes on disk."""
    last: bool
    result: "CheckedFile | _Job"


class _Job:
    """A fork that tokenizes some stretches."""

    def __init__(self, stretches: list[tuple[int, Stretch]], tokenizer: DocumentTokenizer) -> None:
        self._path = stretches[0][1].path if stretches else "an empty file"
        self._output = output = os.fdopen(os.memfd_create("tokens"), "w+b")

        def work() -> int:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
            with output:
                try:
                    output.write(tokenize(stretches, tokenizer))
                    return EXIT_DONE
                except InputError as error:
                    problems = [(each.subject, each.reason) for each in error.problems]
                except Exception as error:  # A tokenizer raises no narrower class.
                    problems = [(str(self._path), f"Tokenizing failed with {headline(error)}")]
                output.write(json.dumps(problems).encode())
                return EXIT_BAD_INPUT

        self._process = ForkedProcess(work, keep=[output.fileno()])

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    def result(self) -> bytes:
        status = self._process.wait()
        with self._output as output:
            output.seek(0)
            content = output.read()
        if status == EXIT_BAD_INPUT:
            raise InputError(*(Problem(*problem) for problem in json.loads(content)))
        if status != EXIT_DONE:
            raise RunError(
                f"The process that tokenized {self._path} ended with status {status}. "
                "Run the command again, which goes on from there."
            )
        return content

    def cancel(self) -> None:
        self._process.kill()
        self._output.close()


class CorpusTokenizer:
    """Turns lists of files into `TokenFile`s."""

    def __init__(self, spec: TextSpec, tokenizer: DocumentTokenizer, notices: list[str]) -> None:
        self._spec, self._tokenizer, self._notices = spec, tokenizer, notices
        self._new_notices: list[str] = []
        self._cache = TokenCache(self._new_notices)
        self._identity: str = tokenizer.type
        if isinstance(tokenizer, Pretrained):
            roles = tokenizer.start, tokenizer.end, tokenizer.unknown
            self._identity = name_of(tokenizer.definition, roles)
            assert tokenizer.backend  # parsed once, before the forks
        self._pending: deque[_Chunk] = deque()

    def tokenize(self, files: Sequence[Path], key: str, *, lone: bool) -> list[TokenFile]:
        """Tokenize the `files` of config `key`. For `lone`, see `DocumentFile`."""
        shards, made = list(_shards(files, key)), []
        processes = max(1, min(allowed_cores(), available_memory()[0] // _MEMORY_PER_PROCESS))
        progress = Progress(printable(key), sum(shard.size for shard in shards))
        turn = self._cache.turn(name_of(self._identity, files), progress.say_waiting)
        with closing(progress), turn:
            try:
                for shard in shards:
                    if self._recall(shard, lone):
                        progress.advance(shard.size, cached=True)
                        continue
                    made.append(shard)
                    for chunk in self._cut(shard, key, lone):
                        self._settle(progress, most_left=processes - 1)
                        self._pending.append(self._start(shard, *chunk))
                self._settle(progress, most_left=0)
            finally:
                while self._pending:
                    if isinstance(job := self._pending.pop().result, _Job):
                        job.cancel()
        for shard in made:
            self._remember(shard)  # again, as most chunks are now old enough for a stamp
        found = [notice for shard in shards for notice in shard.notices]
        notices = [*dict.fromkeys(self._new_notices), *list(dict.fromkeys(found))[:_MOST_NOTICES]]
        self._notices += [notice for notice in notices if notice not in self._notices]
        return [chunk for shard in shards for chunk in shard.chunks]

    def _recall(self, shard: _Shard, lone: bool) -> bool:
        """Take a shard's chunks from the cache without reading its files, if none has changed."""
        stamps = list(map(stamp_of, shard.paths))
        if None in stamps:
            return False
        reading_keys = self._spec.model_dump(
            include={"text", "encoding", "header", "quotes", "sheet"}
        )
        shard.memo = name_of(self._identity, reading_keys, lone, shard.paths, stamps)
        if not (known := self._cache.recall(shard.memo)):
            return False
        chunks = [self._find(shard, *each) for each in zip(*known["chunks"], strict=True)]
        if None in chunks:
            return False
        shard.chunks, shard.notices = list(filter(None, chunks)), known["notices"]
        if known != self._facts(shard):
            self._remember(shard)
        return True

    def _find(self, shard: _Shard, name: str, stamp: list[int] | None) -> TokenFile | None:
        with suppress(DamagedFileError):
            if entry := self._cache.find(name, stamp):
                (chunk := TokenFile(entry, shard.paths)).index()
                return chunk
        return None

    def _facts(self, shard: _Shard) -> dict[str, object]:
        names = [chunk.content.name for chunk in shard.chunks]
        return {"chunks": [names, self._cache.stamps(names)], "notices": shard.notices}

    def _remember(self, shard: _Shard) -> None:
        if shard.memo:
            self._cache.remember(shard.memo, self._facts(shard))

    def _cut(
        self, shard: _Shard, key: str, lone: bool
    ) -> Iterator[tuple[list[tuple[int, Stretch]], str, int, bool]]:
        """A shard's chunks: the stretches, their name, their size on disk, and which is last."""
        stretches: list[tuple[int, Stretch]] = []
        digest, size, counted = hashlib.sha256(), 0, 0
        for number, path in enumerate(shard.paths):
            file = DocumentFile(path, key, self._spec, shard.notices, lone)
            for stretch, reached in file.stretches():
                if size >= CHUNK_BYTES:
                    share = max(0, min(reached, shard.size) - counted)
                    yield stretches, name_of(self._identity, digest.digest()), share, False
                    stretches, digest, size, counted = [], hashlib.sha256(), 0, counted + share
                stretches.append((number, stretch))
                digest.update(b"file %d\n" % number)
                for content in stretch.content():
                    digest.update(content)
                    size += len(content)
        shard.notices = list(dict.fromkeys(shard.notices))[:_MOST_NOTICES]
        yield stretches, name_of(self._identity, digest.digest()), shard.size - counted, True

    def _start(
        self, shard: _Shard, stretches: list[tuple[int, Stretch]], name: str, size: int, last: bool
    ) -> _Chunk:
        result = self._cache.find(name) or _Job(stretches, self._tokenizer)
        return _Chunk(name, shard, size, last, result)

    def _settle(self, progress: Progress, most_left: int) -> None:
        """Store the chunks that are done, in order, and wait until few enough are left."""
        while self._pending:
            chunk = self._pending[0]
            if isinstance(job := chunk.result, _Job):
                if len(self._pending) <= most_left and not job.ended:
                    return
                entry = self._cache.store(chunk.name, job.result())
            else:
                entry = job
            self._pending.popleft()
            chunk.shard.chunks.append(TokenFile(entry, chunk.shard.paths))
            if chunk.last:
                self._remember(chunk.shard)
            progress.advance(chunk.size, cached=entry is job)


def _shards(files: Sequence[Path], key: str) -> Iterator[_Shard]:
    small = _Shard()
    for path in files:
        with reading(key, str(path)):
            size = path.stat().st_size
        alone = size >= (_SMALL_RECORDS_BYTES if is_named_as_records(path) else _SMALL_TEXT_BYTES)
        if small.paths and (alone or small.size >= _SMALL_TEXT_BYTES):
            yield small
            small = _Shard()
        if alone:
            yield _Shard([path], size)
        else:
            small.paths.append(path)
            small.size += size
    if small.paths:
        yield small
