"""Train the speech activity model on the pools that `prepare_speech_activity.py` wrote.

    python scripts/train_speech_activity.py POOLS first.safetensors --updates 12000
    python scripts/train_speech_activity.py POOLS speech-activity.safetensors --updates 7500 --refine first.safetensors

The second run adds the harshly degraded pools, at a lower learning rate. The bundled model was made in this way,
except that its first run was stopped after 8,600 updates. This needs PyTorch, and runs on one thread.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from speech_activity_examples import Examples
from torch.nn import functional

from earwitness.features.speech_activity import (
    DILATIONS,
    LOOK_AHEAD_FRAMES,
    STEP_FRAMES,
    History,
    SpeechActivityModel,
    network_inputs,
)

PATCH_FEATURES, CHANNELS = 32, 64
BATCH = 16
MUON_RATE, ADAM_RATE, WEIGHT_DECAY = 0.01, 0.004, 0.02
_REFINING_SCALE = 0.4  # of the learning rates
_LEVEL_SCALE = 0.25


class Network(torch.nn.Module):
    """The trainable twin of `SpeechActivityModel`, whose first layer is parametrised on whitened patches."""

    def __init__(self, patches: np.ndarray) -> None:
        super().__init__()
        positions, size = patches.shape[-2:]
        rows = patches.reshape(-1, size).astype(np.float64)
        variances, axes = np.linalg.eigh(np.cov(rows.T))
        self.patch_mean = torch.tensor(rows.mean(axis=0), dtype=torch.float32)
        # Whitening is partial, so that the spectral envelope still outweighs the noise in single bins.
        self.whitening = torch.tensor(axes * variances**-0.35 @ axes.T, dtype=torch.float32)

        def weights(*shape: int, gain: float = 1) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.randn(shape) * gain / shape[-2] ** 0.5)

        def bias(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.zeros(shape))

        self.patch_weights, self.patch_bias = weights(size, PATCH_FEATURES), bias(PATCH_FEATURES)
        self.spectrum_weights = weights(positions * PATCH_FEATURES, CHANNELS)
        self.level_weights, self.input_bias = weights(2, CHANNELS, gain=0.5), bias(CHANNELS)
        self.context_weights = weights(len(DILATIONS), 3 * CHANNELS, CHANNELS, gain=0.4)
        self.context_biases = bias(len(DILATIONS), CHANNELS)
        self.output_weights, self.output_bias = weights(CHANNELS, STEP_FRAMES, gain=0.1), bias(STEP_FRAMES)

    def folded(self) -> dict[str, torch.Tensor]:
        """Return the weights that act on raw inputs, under the names of `SpeechActivityModel`."""
        patch_weights = self.whitening @ self.patch_weights
        return dict(self.named_parameters()) | {
            "patch_weights": patch_weights,
            "patch_bias": self.patch_bias - self.patch_mean @ patch_weights,
            "level_weights": _LEVEL_SCALE * self.level_weights,
        }

    def load(self, path: Path) -> None:
        """Start from a saved model, by undoing `folded`."""
        weights = {name: torch.tensor(array) for name, array in safetensors.numpy.load_file(path).items()}
        weights["patch_bias"] += self.patch_mean @ weights["patch_weights"]
        weights["patch_weights"] = torch.linalg.solve(self.whitening, weights["patch_weights"])
        weights["level_weights"] /= _LEVEL_SCALE
        self.load_state_dict(weights)

    def save(self, path: Path) -> None:
        model = SpeechActivityModel(**{name: tensor.detach().numpy() for name, tensor in self.folded().items()})
        safetensors.numpy.save_file(model.arrays(), path)

    def forward(self, patches: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
        """Return log-odds (4 S, B), late by the look-ahead, from the `network_inputs` of a batch of B."""
        weights, (steps, batch) = self.folded(), patches.shape[:2]
        local = torch.addmm(weights["patch_bias"], patches.flatten(0, 2), weights["patch_weights"]).relu_()
        level_terms = torch.addmm(self.input_bias, levels.flatten(0, 1), weights["level_weights"])
        hidden = torch.addmm(level_terms, local.view(steps * batch, -1), self.spectrum_weights).relu_()
        for dilation, matrix, bias in zip(DILATIONS, self.context_weights, self.context_biases, strict=True):
            lag = dilation * batch
            past = functional.pad(hidden, (0, 0, 2 * lag, 0))
            taps = torch.cat([past[: -2 * lag], past[lag:-lag], hidden], dim=1)
            hidden = hidden + torch.addmm(bias, taps, matrix).relu_()
        log_odds = torch.addmm(self.output_bias, hidden, self.output_weights)
        return log_odds.view(steps, batch, STEP_FRAMES).transpose(1, 2).reshape(-1, batch)


class Muon(torch.optim.Optimizer):
    """Momentum whose updates are orthogonalised, as `torch.optim.Muon` but in float32, which a CPU needs for speed."""

    def __init__(self, matrices: list[torch.nn.Parameter], rate: float) -> None:
        super().__init__(matrices, {"lr": rate})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix)).lerp_(matrix.grad, 0.07)
            update = matrix.grad.lerp(momentum, 0.93)
            update /= update.norm(dim=(-2, -1), keepdim=True) + 1e-12
            for _ in range(5):  # Newton–Schulz iterations, which take every singular value close to 1
                gram = update.mT @ update
                update = 3.4445 * update + update @ (2.0315 * gram @ gram - 4.775 * gram)
            matrix.mul_(1 - group["lr"] * WEIGHT_DECAY).sub_(update, alpha=group["lr"])


def train(examples: Examples, updates: int, minutes: float, out: Path, start: Path | None) -> None:
    """Minimise the weighted cross-entropy of the frames, for so many updates or minutes, whichever ends first.

    The learning rate falls linearly to 0 at that end. The weights are written to `out` as training goes on.
    """
    network = Network(network_inputs(examples.batch(64)[0], History())[0])
    if start:
        network.load(start)
    matrices = [network.patch_weights, network.spectrum_weights, network.context_weights]
    others = [parameter for parameter in network.parameters() if all(parameter is not matrix for matrix in matrices)]
    scale = _REFINING_SCALE if start else 1
    optimisers = [Muon(matrices, scale * MUON_RATE), torch.optim.Adam(others, scale * ADAM_RATE)]
    began, losses = time.monotonic(), []
    for update in range(1, updates + 1):
        progress = max((update - 1) / updates, (time.monotonic() - began) / 60 / minutes)
        if progress >= 1:
            break
        log_mels, labels, weights = examples.batch(BATCH)
        log_odds = network(*map(torch.from_numpy, network_inputs(log_mels, History())))[LOOK_AHEAD_FRAMES:]
        targets = (torch.from_numpy(array[:-LOOK_AHEAD_FRAMES]) for array in (labels, weights))
        loss = functional.binary_cross_entropy_with_logits(log_odds, *targets)
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = optimiser.defaults["lr"] * min(update / 50, 1 - progress)
            optimiser.step()
        losses.append(loss.item())
        if update % 200 == 0:
            print(f"update {update}: loss {np.mean(losses[-200:]):.4f}, {time.process_time():.0f} s", flush=True)
            network.save(out)
    network.save(out)
    print(f"finished after {len(losses)} updates")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pools", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--updates", type=int, default=12_000)
    parser.add_argument("--minutes", type=float, default=np.inf, help="a limit on wall-clock time")
    parser.add_argument("--refine", type=Path, help="a model to start from")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    refining = arguments.refine is not None
    examples = Examples(arguments.pools, np.random.default_rng(int(refining)), harsh=refining)
    train(examples, arguments.updates, arguments.minutes, arguments.out, arguments.refine)


if __name__ == "__main__":
    main()
