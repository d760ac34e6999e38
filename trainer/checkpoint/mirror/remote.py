"""The few file operations that a mirror needs, on a directory or on anything fsspec reaches."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

import fsspec

from trainer import extras
from trainer.errors import did_you_mean, refuse
from trainer.rundir.files import replacing, sync_directory

SUBJECT = "checkpoint.mirror"
_EXTRAS = {"s3": "s3", "s3a": "s3"}
_UNFIT = {"memory", "http", "https", "data"}


class Remote(Protocol):
    """Names are relative, with `/`. Failures are an `OSError`. As text, it is its location."""

    def is_inside(self, directory: Path) -> bool: ...

    def names(self, folder: str) -> list[str]:
        """What is directly in `folder`; nothing if it does not exist."""

    def chunks(self, name: str) -> Iterator[bytes]: ...

    def put(self, name: str, source: BinaryIO) -> None:
        """Store a file whole or not at all."""

    def duplicate(self, name: str, existing: str) -> None:
        """Store a file that the mirror has already, without sending it again."""

    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def shown(location: str) -> str:
    """Without any password: messages go to the run's log."""
    return re.sub(r"(?<=://)[^/]*@", "", location)


def local_path(location: str) -> Path:
    return Path(location.removeprefix("file://")).expanduser()


def check_driver(url: str) -> None:
    """Refuse a URL that no installed driver serves. It connects to nothing."""
    protocol, _, place = url.partition("://")
    known = fsspec.available_protocols()
    if protocol not in known:
        raise refuse(
            SUBJECT, f'fsspec knows no protocol "{protocol}".{did_you_mean(protocol, known)}'
        )
    if protocol in _UNFIT:
        raise refuse(SUBJECT, f"A {protocol}:// URL cannot keep files that a run writes.")
    if not place.strip("/"):
        raise refuse(SUBJECT, f"{url} names no place. Expected {protocol}://BUCKET/FOLDER.")
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        advice = extras.advice(extra) if extra else error
        raise refuse(SUBJECT, f"The driver for {protocol}:// is missing. {advice}") from None


def open_remote(location: str) -> Remote:
    return _Url(location) if is_url(location) else _Directory(local_path(location))


class _Directory:
    """Not through fsspec, whose local files are neither synced nor replaced atomically."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def is_inside(self, directory: Path) -> bool:
        return self.root.resolve().is_relative_to(directory.resolve())

    def names(self, folder: str) -> list[str]:
        try:
            return [path.name for path in (self.root / folder).iterdir()]
        except FileNotFoundError:
            return []

    def chunks(self, name: str) -> Iterator[bytes]:
        with (self.root / name).open("rb") as file:
            while chunk := file.read(2**20):
                yield chunk

    def put(self, name: str, source: BinaryIO) -> None:
        path = self._prepared(name)
        with replacing(path) as file:
            shutil.copyfileobj(source, file, 2**20)

    def duplicate(self, name: str, existing: str) -> None:
        path = self._prepared(name)
        os.link(self.root / existing, path)
        sync_directory(path.parent)

    def remove(self, name: str) -> None:
        path = self.root / name
        path.unlink(missing_ok=True)
        if path.parent != self.root and path.parent.is_dir() and not any(path.parent.iterdir()):
            path.parent.rmdir()

    def _prepared(self, name: str) -> Path:
        path = self.root / name
        for folder in reversed(path.parents):
            if not folder.is_dir():
                folder.mkdir()
                sync_directory(folder.parent)
        return path


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Each driver raises its own library's errors, which share no base class."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(shown(str(error))) from error


class _Url:
    def __init__(self, url: str) -> None:
        check_driver(url)
        protocol = url.partition("://")[0]
        with _as_os_error():
            self.files, root = fsspec.url_to_fs(
                url, skip_instance_cache=True, use_listings_cache=False
            )
        self.root = root.rstrip("/")
        # Object stores have no folders and publish a file only once it is complete.
        self.is_object_store = protocol in {"s3", "s3a", "gs", "gcs", "az", "abfs"}
        self._shown = shown(url)

    def __str__(self) -> str:
        return self._shown

    def is_inside(self, directory: Path) -> bool:
        return False

    def names(self, folder: str) -> list[str]:
        try:
            with _as_os_error():
                paths = self.files.ls(f"{self.root}/{folder}".rstrip("/"), detail=False)
        except FileNotFoundError as error:
            # Taken for an empty mirror, a mistyped bucket would start a lost run over.
            if "NoSuchBucket" in str(error.__cause__):
                raise refuse(SUBJECT, f"The bucket of {self} does not exist.") from None
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def chunks(self, name: str) -> Iterator[bytes]:
        with _as_os_error(), self.files.open(f"{self.root}/{name}", "rb") as file:
            while chunk := file.read(2**20):
                yield chunk

    def put(self, name: str, source: BinaryIO) -> None:
        path = f"{self.root}/{name}"
        with _as_os_error():
            if self.is_object_store:
                # Closing a file would publish it even after an error; this commits only at the end.
                with self.files.transaction, self.files.open(path, "wb") as file:
                    shutil.copyfileobj(source, file, 2**20)
                return
            self.files.makedirs(path.rpartition("/")[0], exist_ok=True)
            with self.files.open(f"{path}.partial", "wb") as file:
                shutil.copyfileobj(source, file, 2**20)
            self.files.mv(f"{path}.partial", path)

    def duplicate(self, name: str, existing: str) -> None:
        with _as_os_error():
            self.files.cp_file(f"{self.root}/{existing}", f"{self.root}/{name}")

    def remove(self, name: str) -> None:
        try:
            with _as_os_error():
                self.files.rm_file(f"{self.root}/{name}")
        except FileNotFoundError:
            pass
