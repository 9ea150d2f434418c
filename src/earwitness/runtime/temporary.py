"""Keep private temporary folders that do not outlive their users, however those end.

Each process that uses a folder holds a shared lock in it, which the operating system lifts when the process dies. A
small watcher process, which is this file run as a script, waits for that and removes the folder. If the watcher dies
too, as in a power cut or at the end of a Slurm job, the next process to make such a folder removes the abandoned one.
Where there are no locks, as on Windows, a folder is removed only when it is released.

The watcher has only the standard library, so this file imports nothing else.
"""

import errno
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PREFIX, _LOCK_FILE = "earwitness-temporary-", "lock"

_claims: dict[str, tuple[Path, ExitStack]] = {}
_released: set[str] = set()
_mutex = threading.Lock()


def new_name() -> str:
    """Return a name for a temporary folder, by which any process on any machine can `claim` it."""
    return _PREFIX + secrets.token_hex(12)


def claim(name: str) -> Path:
    """Return this machine's folder of that name, making it if need be. It lasts until `release` or this process's end.

    Raises:
        InterruptedError: If it has been released, so that a task which ends late cannot leave a new folder behind.
    """
    with _mutex:
        if name in _released:
            raise InterruptedError
        if name not in _claims:
            remove_abandoned()
            folder, cleanup = Path(tempfile.gettempdir(), name), ExitStack()
            cleanup.callback(_remove_unless_used, folder)
            cleanup.callback(_unlock, _locked(folder))
            _start_watcher(folder, cleanup)
            _claims[name] = folder, cleanup
        return _claims[name][0]


def release(name: str) -> None:
    """Give up this process's claim, if it has one, and remove the folder unless another process still uses it."""
    with _mutex:
        _released.add(name)
        if name in _claims:
            _claims.pop(name)[1].close()


@contextmanager
def releasing(name: str) -> Iterator[None]:
    """Release the folder when the block ends."""
    try:
        yield
    finally:
        release(name)


def remove_abandoned() -> None:
    """Remove this user's temporary folders that no living process has claimed."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            _remove_unless_used(folder, needs_proof=True)


def _locked(folder: Path) -> BinaryIO:
    """Make the folder and return its lock file, with a shared lock. It starts again if the folder is being removed."""
    while True:
        folder.mkdir(0o700, exist_ok=True)
        with suppress(FileNotFoundError), ExitStack() as stack:
            file = stack.enter_context(_open_lock(folder))
            _lock(file, "LOCK_SH")
            if os.path.samestat(os.fstat(file.fileno()), (folder / _LOCK_FILE).stat()):
                stack.pop_all()
                return file


def _unlock(file: BinaryIO) -> None:
    _lock(file, "LOCK_UN")  # closing would not be enough if a forked child has the file too
    file.close()


def _start_watcher(folder: Path, cleanup: ExitStack) -> None:
    """Start the watcher in a session of its own, so that a signal to this process's group does not reach it."""
    if sys.platform != "win32" and sys.executable and not getattr(sys, "frozen", False):
        command, nothing = [sys.executable, "-I", "-S", __file__, str(folder)], subprocess.DEVNULL
        with suppress(OSError):
            watcher = subprocess.Popen(command, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True)
            cleanup.callback(watcher.wait)
            cleanup.callback(watcher.kill)


def _remove_unless_used(folder: Path, needs_proof: bool = False, waits: bool = False) -> None:
    """Remove a folder if no process holds its lock or, if `waits` is set, once none does.

    With `needs_proof`, it stays if there are no locks to tell by. The lock file goes last, so that a process that is
    claiming the folder waits until it is empty.
    """
    with suppress(OSError):
        with _open_lock(folder) as file:
            if not _lock(file, "LOCK_EX", waits) and needs_proof:
                return
            if not os.path.samestat(os.fstat(file.fileno()), (folder / _LOCK_FILE).stat()):
                return
            for path in set(folder.iterdir()) - {folder / _LOCK_FILE}:
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)
            if sys.platform == "win32":  # it cannot delete an open file
                file.close()
            (folder / _LOCK_FILE).unlink()
        folder.rmdir()


def _open_lock(folder: Path) -> BinaryIO:
    """Open a folder's lock file, after checking that the folder is this user's and is not a link."""
    if folder.is_symlink() or (sys.platform != "win32" and folder.stat().st_uid != os.geteuid()):
        raise PermissionError(errno.EACCES, "it is not this user's folder", str(folder))
    return os.fdopen(os.open(folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600), "r+b")


def _lock(file: BinaryIO, operation: str, waits: bool = True) -> bool:
    """Apply one of `flock`'s operations, and return False if the system or the file system has no locks.

    Raises:
        BlockingIOError: If another process holds the lock, and `waits` is not set.
    """
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, getattr(fcntl, operation) | (0 if waits else fcntl.LOCK_NB))
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


if __name__ == "__main__":
    _remove_unless_used(Path(sys.argv[1]), needs_proof=True, waits=True)
