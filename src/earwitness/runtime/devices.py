"""Choose where the arithmetic runs: in NumPy on the CPU, or in PyTorch on a GPU.

Numerical code gets its array API namespace from its arrays, so one implementation serves both. Tensors have a separate
branch only where a device needs dense batches: in the GMM's frame expansion, pruning and statistics, in JFA's sums over
groups, and in the Cholesky routines. Models and results are always NumPy arrays.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from earwitness.runtime.errors import EarwitnessError, needing_extra

CPU = "cpu"
_device = ContextVar("device", default=CPU)
_TORCH_BATCH_BYTES = 1 << 28  # for tensors in main memory


def current_device() -> str:
    """Return the name of the device chosen by the enclosing `on_device`, or `cpu` if there is none."""
    return _device.get()


@contextmanager
def on_device(name: str) -> Iterator[None]:
    """Compute on the named device within the block.

    `cpu` is NumPy, `cuda` or `cuda:N` is a GPU, and `torch` is PyTorch on the CPU.
    """
    check_device_name(name)
    if name != CPU:
        with needing_extra("gpu", f"the device {name}"):
            import array_api_compat  # noqa: F401
            import torch
        if name != "torch" and int(name.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
            raise EarwitnessError(f"the device {name} is not there: PyTorch {torch.__version__} finds {count} GPUs")
    token = _device.set(name)
    try:
        yield
    finally:
        _device.reset(token)


@contextmanager
def explaining_full_device() -> Iterator[None]:
    """Turn a GPU's running out of memory within the block into an `EarwitnessError` that gives the remedy."""
    try:
        yield
    except import_module("torch").cuda.OutOfMemoryError as error:
        remedy = "use smaller batches with EARWITNESS_BATCH_MB, smaller sizes, or a card that nothing else is using"
        raise EarwitnessError(f"the device {_device.get()} is out of memory; {remedy}") from error


def check_device_name(name: str) -> None:
    """Raise `EarwitnessError` unless `name` is a valid name for a device, which need not be present."""
    if not re.fullmatch(r"cpu|torch|cuda(:\d{1,3})?", name):
        raise EarwitnessError(f"a device is cpu, cuda, cuda:N or torch, not {name!r}")


def batch_size(numbers: int) -> int:
    """Return how many items make a batch on the current device, if each needs `numbers` float32 values there.

    A batch may fill `EARWITNESS_BATCH_MB` megabytes if that is set, and otherwise a share of the device's memory.
    """
    if chosen := os.environ.get("EARWITNESS_BATCH_MB"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise EarwitnessError(f"EARWITNESS_BATCH_MB is {chosen!r}, not a whole number above 0")
        return max(1, int(chosen) * 1_000_000 // (4 * numbers))
    return max(1, _batch_bytes(_device.get()) // (4 * numbers))


@cache
def _batch_bytes(name: str) -> int:
    """Return an eighth of the memory that a GPU has free when first asked, which leaves the rest for the models.

    It is rounded down to a power of two, so that runs on one card have the same batches and the same rounding errors.
    """
    if not name.startswith("cuda"):
        return _TORCH_BATCH_BYTES
    index = name.partition(":")[2]
    free, _ = import_module("torch").cuda.mem_get_info(int(index) if index else None)
    return 1 << max(free.bit_length() - 4, 20)


def is_tensor(array: object) -> bool:
    """Return True if `array` is a PyTorch tensor, without importing PyTorch."""
    return hasattr(array, "is_cuda")


def namespace(array: object) -> Any:
    """Return the array API namespace of `array`: NumPy, or the compatible wrapper of PyTorch."""
    return import_module("array_api_compat").array_namespace(array) if is_tensor(array) else np


def to_device(array: Any) -> Any:
    """Move a NumPy array to the current device. A tensor is returned as it is."""
    name = _device.get()
    return array if name == CPU or is_tensor(array) else _tensor(array, CPU if name == "torch" else name)


def to_host(array: Any) -> Any:
    """Convert a tensor to a NumPy array. Anything else is returned as it is."""
    return array.detach().cpu().numpy() if is_tensor(array) else array


def like(array: Any, other: Any) -> Any:
    """Convert `array` to the device and dtype of `other`, copying it only if necessary."""
    if not is_tensor(other):
        return np.asarray(array, other.dtype)
    return (array if is_tensor(array) else _tensor(array, other.device)).to(other.dtype)


def zeros(shape: tuple[int, ...], other: Any, dtype: Any = None) -> Any:
    """Return zeros on the device of `other`, in its dtype unless `dtype` is given."""
    return namespace(other).zeros(shape, dtype=dtype or other.dtype, device=other.device)


def columns(array: Any, indices: Any) -> Any:
    """Return `array[..., indices]`, using NumPy's faster `take` where possible."""
    return array[..., indices] if is_tensor(array) else array.take(indices, axis=-1)


def total(array: Any) -> float:
    """Return the sum of all entries, accumulated in float64."""
    xp = namespace(array)
    return float(xp.sum(array, dtype=xp.float64))


def _tensor(array: Any, device: object) -> Any:
    """Convert a NumPy array to a tensor, copying it if it is read-only or not contiguous, as PyTorch requires."""
    return import_module("torch").from_numpy(np.require(array, requirements=["C", "W"])).to(device)
