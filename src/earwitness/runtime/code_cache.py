"""Keep Numba's machine code on disk, where that can be done safely.

Numba's own cache fails if it finds no writable folder, hands a damaged file to LLVM, which aborts the process, and runs
whatever it finds, whoever wrote it. With this one, each of those cases costs only the time to compile again.
"""

import hashlib
import inspect
import os
import pickle
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from platformdirs import user_cache_path

from earwitness import __version__
from earwitness.runtime.errors import EarwitnessError
from earwitness.runtime.files import atomic_write

_DIGEST_BYTES = 32


class CodeCache(NullCache):  # type: ignore[misc]
    """This cache holds one function's machine code, in a file for each signature and processor.

    A file starts with a digest of its name, its content, the function's source file and the versions that compiled it.
    A file that is damaged or out of date fails that check, and is replaced.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name, self._source = f"{function.__module__}.{function.__qualname__}", Path(inspect.getfile(function))

    def load_overload(self, signature: object, context: Any) -> Any:
        """Return the compiled function from the first folder that has it intact, or None."""
        context.refresh()
        name = self._file_name(signature, context.codegen())
        for folder in self._folders():
            with suppress(OSError), (folder / name).open("rb") as file:
                if self._is_trusted(os.fstat(file.fileno())):
                    digest, content = file.read(_DIGEST_BYTES), file.read()
                    if digest == self._digest(name, content):
                        return CompileResult._rebuild(context, *pickle.loads(content))
        return None

    def save_overload(self, signature: object, result: Any) -> None:
        """Write the compiled function to the first folder that takes it, if any does."""
        if result.library.has_dynamic_globals:  # it holds addresses in this process
            return
        name, content = self._file_name(signature, result.codegen), dumps(result._reduce())
        for folder in self._folders():
            with suppress(OSError, EarwitnessError):
                with atomic_write(folder / name, private=True) as file:
                    file.writelines([self._digest(name, content), content])
                (folder / name).chmod(0o644)  # an image that root has built is run by other users
                return

    def _folders(self) -> Iterator[Path]:
        """Yield the trusted folders in order of preference, ending with the first that is writable."""
        for folder, mode in self._candidates():
            with suppress(OSError):
                folder.mkdir(mode, parents=True, exist_ok=True)
                if self._is_trusted(folder.lstat()):
                    yield folder
                    if os.access(folder, os.W_OK):
                        return

    def _candidates(self) -> Iterator[tuple[Path, int]]:
        """Yield each place for the cache, with the permissions to create it with."""
        if numba.config.CACHE_DIR:
            yield Path(numba.config.CACHE_DIR, "earwitness"), 0o755
        yield self._source.with_name("__pycache__"), 0o755
        with suppress(RuntimeError, OSError):  # a user may have no home
            if (folder := user_cache_path("earwitness", appauthor=False)).is_absolute():
                yield folder / "compiled", 0o700
        if sys.platform != "win32":
            yield Path(os.environ.get("TMPDIR") or "/tmp", f"earwitness-compiled-{os.geteuid()}"), 0o700

    def _is_trusted(self, status: os.stat_result) -> bool:
        """Return True if only this user, root or the owner of the source code can write a file or folder."""
        if sys.platform == "win32":  # it has no such modes, and its places are the installation and the user's profile
            return True
        is_shared = stat.S_ISLNK(status.st_mode) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return not is_shared and status.st_uid in (os.geteuid(), 0, self._source.stat().st_uid)

    def _file_name(self, signature: object, codegen: Any) -> str:
        variant = repr((self._source, signature, codegen.magic_tuple(), sys.implementation.cache_tag))
        return f"{self._name}.{hashlib.sha256(variant.encode()).hexdigest()[:16]}.code"

    def _digest(self, name: str, content: bytes) -> bytes:
        versions = repr((name, __version__, numba.__version__, sys.version)).encode()
        return hashlib.sha256(versions + self._source.read_bytes() + content).digest()
