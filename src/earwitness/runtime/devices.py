"""Choose where the arithmetic runs: in NumPy on the CPU, or in PyTorch on a GPU.

Numerical code gets its array API namespace from its arrays, so one implementation serves both. Only the GMM's frame
expansion and pruning, and the batched Cholesky routines, have a separate branch for tensors. Models and results are
always NumPy arrays.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import numpy as np

from earwitness.runtime.errors import EarwitnessError, needing_extra

CPU = "cpu"
_device = ContextVar("device", default=CPU)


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


def check_device_name(name: str) -> None:
    """Raise `EarwitnessError` unless `name` is a valid name for a device, which need not be present."""
    if not re.fullmatch(r"cpu|torch|cuda(:\d{1,3})?", name):
        raise EarwitnessError(f"a device is cpu, cuda, cuda:N or torch, not {name!r}")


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
