"""Download archives that are pinned by size and hash, resuming where a download stopped, and unpack them.

Pooch checks the hash and puts the file in place. Its own downloader cannot resume, so it is given one that can.
"""

import logging
import os
import re
import shutil
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import pooch
import requests
import urllib3

from earwitness.runtime.errors import EarwitnessError, WriteError
from earwitness.runtime.progress import log, no_progress, stage

MIRROR_VARIABLE = "EARWITNESS_MIRROR"

_BLOCK_BYTES = 1 << 16
_TIMEOUT_SECONDS = 60
_RETRY_SECONDS = (0.25, 1, 4)  # the pause after each attempt in a row that got no further
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class DownloadError(EarwitnessError):
    """A file cannot be downloaded or unpacked, or is not the file that was pinned."""


@dataclass(frozen=True)
class Archive:
    """An archive is a compressed tar file on its maker's host.

    Attributes:
        url: Its address.
        size: Its size in bytes.
        sha256: Its SHA-256 digest in hexadecimal.
    """

    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def address(self) -> str:
        """The address to download from, which is on the mirror if one is set."""
        return f"{mirror.rstrip('/')}/{self.name}" if (mirror := os.environ.get(MIRROR_VARIABLE)) else self.url

    @property
    def shown_address(self) -> str:
        """The address without any user name and password, for messages."""
        return re.sub(r"(^|//)[^/]*@", r"\1", self.address, count=1)

    def partial_file(self, folder: Path) -> Path:
        """Return the file in which an unfinished download is kept."""
        return folder / f"{self.name}.partial"

    def missing_bytes(self, folder: Path) -> int:
        """Return how much is still to be downloaded into `folder`, judging by the sizes of the files there."""
        if _file_size(folder / self.name) == self.size:
            return 0
        return max(self.size - _file_size(self.partial_file(folder)), 0)


def download(archive: Archive, folder: Path) -> Path:
    """Return the archive's file in `folder`, first downloading it unless it is there with the right hash.

    Proxies and certificates are taken from the environment, as Requests does.
    """

    def downloader(url: str, output_file: str, registry: object) -> None:
        _complete(archive, archive.partial_file(folder))
        archive.partial_file(folder).replace(output_file)

    try:
        with _pooch_silenced():
            return Path(pooch.retrieve(archive.url, f"sha256:{archive.sha256}", archive.name, folder, None, downloader))
    except EarwitnessError:
        raise
    except ValueError as error:
        raise DownloadError(
            f"{archive.shown_address}: the download does not have the SHA-256 {archive.sha256}, so it was deleted; "
            f"run the command again, or name another host in {MIRROR_VARIABLE}"
        ) from error
    except OSError as error:
        raise WriteError(
            f"{folder / archive.name}: cannot be written ({error.strerror or error}); "
            "make room there, and run the command again to resume"
        ) from error


def unpack(archive: Path, folder: Path) -> None:
    """Write an archive's regular files below `folder`. Links and devices are skipped, and permissions are ignored."""
    try:
        with stage(f"Unpacking {archive.name}", 1), tarfile.open(archive, "r|*") as members:
            for member in members:
                if not (target := (folder / member.name).resolve()).is_relative_to(folder.resolve()):
                    raise DownloadError(f"{archive}: its file {member.name!r} would lie outside the folder")
                if member.isfile() and (content := members.extractfile(member)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as file:
                        shutil.copyfileobj(content, file)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise DownloadError(f"{archive}: is not a whole tar archive ({error})") from error


def _complete(archive: Archive, partial: Path) -> None:
    """Download what `partial` lacks. Attempts go on for as long as they get further than any before."""
    if _file_size(partial) > archive.size:
        partial.unlink()
    furthest, pauses = _file_size(partial), iter(_RETRY_SECONDS)
    with _download_progress(archive, furthest) as report:
        while _file_size(partial) < archive.size:
            try:
                _request_rest(archive, partial, report)
                cause = "the connection was closed"
            except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
                cause = _root_cause(error)
            if _file_size(partial) > furthest:
                furthest, pauses = _file_size(partial), iter(_RETRY_SECONDS)
            elif pause := next(pauses, None):
                time.sleep(pause)
            else:
                raise _failure(archive, cause)


def _request_rest(archive: Archive, partial: Path, report: Callable[[int], None]) -> None:
    """Ask once for the bytes that `partial` lacks. It starts afresh if the server sends the whole file instead."""
    start = _file_size(partial)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        response = requests.get(archive.address, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
    except ValueError as error:
        raise _failure(archive, "its address, or the proxy's, is not a valid http or https address") from error
    with response:
        status = f"HTTP {response.status_code} {response.reason}"
        if response.status_code in _TRANSIENT_STATUSES:
            raise requests.HTTPError(status)
        if response.status_code == HTTPStatus.OK:
            start = 0
            if (length := response.headers.get("Content-Length", str(archive.size))) != str(archive.size):
                raise _failure(archive, f"the server offers {length} bytes, not {archive.size}")
        elif response.status_code != HTTPStatus.PARTIAL_CONTENT:
            raise _failure(archive, status)
        elif not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
            partial.unlink(missing_ok=True)
            raise requests.HTTPError("the server sent another part of the file than was asked for")
        with partial.open("ab" if start else "wb") as file:
            # Some servers label a .gz file as encoded, but the hash is of its bytes as they are.
            for block in response.raw.stream(_BLOCK_BYTES, decode_content=False):
                file.write(block[: archive.size - file.tell()])
                report(file.tell())
                if file.tell() == archive.size:
                    break


@contextmanager
def _download_progress(archive: Archive, start: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the bytes downloaded so far. With no progress bar, it logs each tenth."""
    label, shown = f"Downloading {archive.name}", start
    with stage(label, archive.size) as advance:

        def report(done: int) -> None:
            nonlocal shown
            if advance is no_progress and 10 * done // archive.size > 10 * shown // archive.size:
                log.info("%s: %d%%", label, 100 * done // archive.size)
            advance(done - shown)
            shown = done

        advance(start)
        yield report


@contextmanager
def _pooch_silenced() -> Iterator[None]:
    """Keep Pooch from announcing downloads on its own logger."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    pooch.get_logger().addFilter(is_warning)
    try:
        yield
    finally:
        pooch.get_logger().removeFilter(is_warning)


def _failure(archive: Archive, cause: str) -> DownloadError:
    return DownloadError(
        f"{archive.shown_address}: cannot be downloaded ({cause}); run the command again to resume, or name a proxy "
        f"in HTTPS_PROXY or a mirror in {MIRROR_VARIABLE}"
    )


def _root_cause(error: BaseException) -> str:
    """Describe the innermost of a nest of errors, such as `Connection refused`."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)


def _file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
