"""Fit the neural countermeasure's weights with PyTorch, and export them as a graph that runs without it."""

import logging
import math
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader

from earwitness.runtime.checkpoint import Checkpoint
from earwitness.runtime.devices import current_device, explaining_full_device
from earwitness.runtime.errors import DataError
from earwitness.runtime.parts import NamedArrays, below
from earwitness.runtime.progress import stage
from earwitness.runtime.threads import check_not_cancelled, thread_count
from earwitness.spoofing.base import NetworkSettings
from earwitness.spoofing.network.examples import Batch, Batches
from earwitness.spoofing.network.grid import CHUNK
from earwitness.spoofing.network.layers import Network
from earwitness.spoofing.network.muon import Muon

_WARM_UP = 0.05  # the share of the updates over which the learning rate rises
_ADAM_RATE = 0.15  # of the biases and scales, relative to Muon's
CHECKPOINT_SECONDS = 60


def in_order(items: Any, numbers: range) -> Iterator[Any]:
    """Yield `items[number]` for each number. Beside a GPU, the idle cores compute them in processes of their own."""
    workers = thread_count() - 1 if current_device().startswith("cuda") else 0
    return iter(DataLoader(items, None, sampler=numbers, num_workers=workers, collate_fn=_unchanged))


def _unchanged(item: Any) -> Any:
    return item


def fit_weights(
    batches: Batches, settings: NetworkSettings, start: NamedArrays | None, checkpoint: Checkpoint
) -> NamedArrays:
    """Train the network, from `start` if that is given, and return its weights by name.

    The state is saved every minute and at the end, and a run that resumes gives the weights of an unbroken one.
    """
    device = torch.device(name if (name := current_device()).startswith("cuda") else "cpu")
    with torch.random.fork_rng([]):
        torch.manual_seed(batches.seed)
        network = Network(settings.width)
    saved = checkpoint.load()
    if weights := below(saved, "weights") or start:
        network.load_state_dict(_tensors(weights))
    network.to(device)
    parameters = dict(network.named_parameters())
    matrices = {
        name for name, value in parameters.items() if name.endswith("weight") and value.ndim > 1 and len(value) > 1
    }
    muon = Muon(value for name, value in parameters.items() if name in matrices)
    adam = torch.optim.AdamW([value for name, value in parameters.items() if name not in matrices], fused=True)
    states = {name: (muon if name in matrices else adam).state[value] for name, value in parameters.items()}
    for name, state in states.items():
        state.update({key: moment.to(device) for key, moment in _tensors(below(saved, f"moments/{name}")).items()})

    def save(done: int) -> None:
        parts = {"weights": network.state_dict()} | {f"moments/{name}": state for name, state in states.items()}
        checkpoint.save(
            done=done, **{f"{part}/{key}": array for part in parts for key, array in _arrays(parts[part]).items()}
        )

    in_bfloat16 = _uses_bfloat16(settings, device)
    updates, saved_at = range(int(saved.get("done", 0)), settings.updates), time.monotonic()
    with stage("Network", len(updates)) as advance, explaining_full_device(), exact_convolutions():
        for update, batch in zip(updates, in_order(batches, updates), strict=True):
            check_not_cancelled()
            network.zero_grad()
            batch_loss(network, batch, device, in_bfloat16).backward()
            rate = settings.learning_rate * _schedule((update + 0.5) / settings.updates)
            for optimiser, factor in ((muon, 1), (adam, _ADAM_RATE)):
                optimiser.param_groups[0]["lr"] = factor * rate
                optimiser.step()
            advance(1)
            if update == updates[-1] or time.monotonic() >= saved_at + CHECKPOINT_SECONDS:
                save(update + 1)
                saved_at = time.monotonic()
    weights = _arrays(network.state_dict())
    if not all(np.isfinite(array).all() for array in weights.values()):
        raise DataError("the network's training diverged; lower network.learning_rate")
    return weights


def batch_loss(network: torch.nn.Module, batch: Batch, device: torch.device, in_bfloat16: bool) -> Tensor:
    """Return the mean loss of the pairs, from their bona fide and spoofed chunks' mean logits b and s over the speech.

        loss = (softplus(−b) + softplus(s)) / 2 + softplus(s − b)

    The last term cancels whatever a pair's chunks share, which is most of the noise in the gradient.
    """
    samples, speech = (torch.as_tensor(array, device=device) for array in batch)
    with torch.autocast(device.type, torch.bfloat16, enabled=in_bfloat16):
        logits = network(samples.flatten(0, 1)).float().view(speech.shape)
    real, spoofed = ((logits * speech).sum(2) / speech.sum(2).clamp(min=1)).T
    return (
        (functional.softplus(-real) + functional.softplus(spoofed)) / 2 + functional.softplus(spoofed - real)
    ).mean()


def exact_convolutions() -> Any:
    """Keep a GPU's float32 convolutions from rounding to TF32, which would bury a spectrum's quiet bins."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)


def export_graph(weights: NamedArrays, settings: NetworkSettings) -> bytes:
    """Return the network as an ONNX graph that takes one chunk, without the exporter's notes on source files."""
    network = Network(settings.width).eval()
    network.load_state_dict(_tensors(weights))
    with _quietly():
        program = torch.onnx.export(
            network, (torch.zeros(1, CHUNK),), input_names=["samples"], dynamo=True, verbose=False
        )
    assert program is not None
    graph = (model := program.model_proto).graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info):
        del part.metadata_props[:]
    return model.SerializeToString()


def _schedule(progress: float) -> float:
    """Return the learning rate's factor, which rises in a line and then falls by half a cosine."""
    return min(progress / _WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2


def _uses_bfloat16(settings: NetworkSettings, device: torch.device) -> bool:
    """Return True if bfloat16 is asked for, or if the processor has instructions for it."""
    if settings.precision != "auto":
        return settings.precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _tensors(arrays: NamedArrays) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep the exporter's remarks on packages that are not installed from reaching the user."""
    level = (logger := logging.getLogger("torch.onnx")).level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
