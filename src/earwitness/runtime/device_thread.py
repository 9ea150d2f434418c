"""Feed a device from one thread, while the other threads decode audio and compute features.

PyTorch loads its CUDA linear algebra on the first call, and fails if two threads make that call at once. It also keeps
cuBLAS handles and workspaces for each thread, and every thread would hold a batch on the device. With one thread, the
device's memory does not depend on the number of cores.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps

from earwitness.runtime.devices import CPU, current_device, explaining_full_device
from earwitness.runtime.threads import is_single_threaded, run_task

_turn = threading.Lock()
_is_feeding = ContextVar("is feeding", default=False)


def on_device_thread[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make `function` run on this process's one device thread, unless the current device is `cpu`.

    Every use of tensors belongs inside such a function. It runs alone, and any maps within it stay on its thread. A
    process that is limited to one thread uses the caller's.
    """

    @wraps(function)
    def wrapper(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if current_device() == CPU or _is_feeding.get():
            return function(*arguments, **options)
        stop = threading.Event()
        task = partial(copy_context().run, _feed, stop, partial(function, *arguments, **options))
        try:
            return task() if is_single_threaded() else _executor(os.getpid()).submit(task).result()
        finally:
            stop.set()  # the caller may have been interrupted

    return wrapper


@cache
def _executor(process: int) -> ThreadPoolExecutor:
    """Return the device thread of a process. A forked child needs a new one."""
    return ThreadPoolExecutor(1, "earwitness-device")


def _feed[Result](stop: threading.Event, call: Callable[[], Result]) -> Result:
    _is_feeding.set(True)
    with _turn, explaining_full_device():
        return run_task(1, stop.is_set, call)
