"""The few file operations that a mirror needs, on a directory or on anything fsspec reaches."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

import fsspec
import psutil

from trainer import extras
from trainer.errors import did_you_mean, refuse
from trainer.rundir.files import replacing, sync_directory

SUBJECT = "checkpoint.mirror"
_EXTRAS = {"s3": "s3", "s3a": "s3", "sftp": "sftp", "ssh": "sftp"}
_UNFIT = {"memory", "http", "https", "data"}
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs"}
_FSTAB = Path("/etc/fstab")


class Remote(Protocol):
    """A mirror's storage. Names are relative, with `/`, and failures are an `OSError`.

    As text, it is its location.
    """

    def is_inside(self, directory: Path) -> bool: ...

    def why_unavailable(self) -> str | None:
        """Say why a mirror that shows no files may be unmounted, and not just new."""

    def names(self, folder: str) -> list[str]:
        """List what is directly in `folder`; nothing if it does not exist."""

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
    """Strip a location of any password, as messages go to the run's log."""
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
    """A local mirror. fsspec's local files are neither synced nor replaced atomically."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def is_inside(self, directory: Path) -> bool:
        return self.root.resolve().is_relative_to(directory.resolve())

    def why_unavailable(self) -> str | None:
        root = self.root.resolve()
        if _is_unmounted(root):
            return f"{root} is a mount point in {_FSTAB}, and is not mounted. Mount it."
        above = root.parent
        if root.exists() or above.is_mount() or above == Path.cwd() or _Directory(above).names(""):
            return None
        return _maybe_unmounted(self)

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


def _is_unmounted(folder: Path) -> bool:
    try:
        entries = [line.partition("#")[0].split() for line in _FSTAB.read_text().splitlines()]
    except FileNotFoundError:
        return False
    listed = {Path(entry[1].replace(r"\040", " ")) for entry in entries if len(entry) > 1}
    return folder in listed - {Path(each.mountpoint) for each in psutil.disk_partitions(all=True)}


def _maybe_unmounted(remote: Remote) -> str:
    return (
        f"{remote} does not exist, and the folder above it is missing or empty, as when a disk is "
        "not mounted. Mount it, or correct the path. For a new mirror, create its folder."
    )


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Turn a driver's errors, which share no base class, into an `OSError`."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(shown(str(error))) from error


class _Url:
    """A mirror that fsspec reaches."""

    def __init__(self, url: str) -> None:
        check_driver(url)
        protocol = url.partition("://")[0]
        options = {}
        if _EXTRAS.get(protocol) == "sftp":
            from trainer.checkpoint.mirror.known_hosts import KnownHostsOnly

            options["host_key_policy"] = KnownHostsOnly()
        with _as_os_error():
            self.files, root = fsspec.url_to_fs(url, skip_instance_cache=True, **options)
        # Not as an argument: some drivers pass theirs on to a library that does not know it.
        self.files.dircache.use_listings_cache = False
        self.root = root.rstrip("/")
        # Object stores have no folders and publish a file only once it is complete.
        self.is_object_store = protocol in _OBJECT_STORES
        self._shown = shown(url)

    def __str__(self) -> str:
        return self._shown

    def is_inside(self, directory: Path) -> bool:
        return False

    def why_unavailable(self) -> str | None:
        if self.root.startswith("/"):
            beside = self._list(self.root.rpartition("/")[0] or "/")
            return None if beside else _maybe_unmounted(self)
        # Credentials may open one folder of a bucket, and not its top.
        with suppress(OSError):
            if self._list(self.root.partition("/")[0]) is None:
                return f"The bucket of {self} does not exist. Correct its name, or create it."
        return None

    def names(self, folder: str) -> list[str]:
        return self._list(f"{self.root}/{folder}".rstrip("/") or "/") or []

    def _list(self, folder: str) -> list[str] | None:
        try:
            with _as_os_error():
                paths = self.files.ls(folder, detail=False)
        except FileNotFoundError:
            return None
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
        folder = name.rpartition("/")[0]
        with suppress(FileNotFoundError), _as_os_error():
            self.files.rm_file(f"{self.root}/{name}")
            if folder and not self.is_object_store and not self.names(folder):
                self.files.rmdir(f"{self.root}/{folder}")
