"""Where the arithmetic runs: NumPy on the processor, or PyTorch on a GPU.

Numerical code takes the array API's namespace from its arrays, so one text serves both. Only the pruning pass and
the batched Cholesky routines have a second version, in ``tensors``. Models and results are always NumPy's.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import numpy as np

from earwitness.runtime.errors import EarwitnessError, needing_extra

Function = TypeVar("Function", bound=Callable[..., Any])

CPU = "cpu"
_chosen = ContextVar("device", default=CPU)


def current_device() -> str:
    return _chosen.get()


@contextmanager
def on_device(name: str) -> Iterator[None]:
    """``cpu`` is NumPy, ``cuda`` or ``cuda:N`` is a GPU, and ``torch`` is PyTorch on the processor."""
    check_device_name(name)
    if name != CPU:
        with needing_extra("gpu", f"the device {name}"):
            import array_api_compat  # noqa: F401
            import torch
        if name != "torch" and int(name.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
            raise EarwitnessError(f"the device {name} is not there: PyTorch {torch.__version__} finds {count} GPUs")
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"cpu|torch|cuda(:\d{1,3})?", name):
        raise EarwitnessError(f"a device is cpu, cuda, cuda:N or torch, not {name!r}")


def is_tensor(array: object) -> bool:
    return hasattr(array, "is_cuda")


def namespace(array: object) -> Any:
    return import_module("array_api_compat").array_namespace(array) if is_tensor(array) else np


def to_device(array: Any) -> Any:
    name = _chosen.get()
    return array if name == CPU or is_tensor(array) else _tensor(array, CPU if name == "torch" else name)


def to_host(array: Any) -> Any:
    return array.detach().cpu().numpy() if is_tensor(array) else array


def like(array: Any, other: Any) -> Any:
    """``array`` on the device of ``other`` and in its type, copied only if it must be."""
    if not is_tensor(other):
        return np.asarray(array, other.dtype)
    return (array if is_tensor(array) else _tensor(array, other.device)).to(other.dtype)


def zeros(shape: tuple[int, ...], other: Any, dtype: Any = None) -> Any:
    """On the device of ``other`` and, unless told, in its type."""
    return namespace(other).zeros(shape, dtype=dtype or other.dtype, device=other.device)


def columns(array: Any, indices: Any) -> Any:
    """``array[..., indices]``, for which NumPy has a faster way."""
    return array[..., indices] if is_tensor(array) else array.take(indices, axis=-1)


def total(array: Any) -> float:
    """The sum of every entry, in float64."""
    xp = namespace(array)
    return float(xp.sum(array, dtype=xp.float64))


def per_device(function: Function) -> Function:
    """If the first argument is a tensor, call the function of the same name in ``tensors`` instead."""

    @wraps(function)
    def either(first: Any, *rest: Any) -> Any:
        chosen = (
            getattr(import_module("earwitness.runtime.tensors"), function.__name__) if is_tensor(first) else function
        )
        return chosen(first, *rest)

    return cast(Function, either)


def _tensor(array: Any, device: object) -> Any:
    """PyTorch takes neither read-only arrays nor those that run backwards."""
    return import_module("torch").from_numpy(np.require(array, requirements=["C", "W"])).to(device)
