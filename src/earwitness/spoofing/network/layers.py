"""The layers of the neural countermeasure, in PyTorch. Only training imports this.

The network is a few branches, each with its own view of a chunk of samples and its own loss. A branch is a small
convolutional network that sees about half a second at a time, so that it learns how speech is rendered and not who
speaks or what is said. It gives two logits for every step: that the speech is bona fide, and that it has been degraded.

No branch sees the chunk's gain, or anything above 7 kHz, where resamplers leave marks of their own.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from earwitness.spoofing.network.settings import RATE

_TOP_HZ = 7000
_FLOOR = 1e-6  # of a bin's power, relative to the mean power of the chunk's samples


class Fourier(nn.Module):
    """The short-time Fourier transform below 7 kHz, with each frame's phase taken at its centre.

    It is a convolution, which ONNX Runtime runs faster than it runs its own transform.

        samples       (B, N)
        real, imag    (B, N / hop, F)
    """

    kernels: Tensor

    def __init__(self, size: int, hop: int) -> None:
        super().__init__()
        self.size, self.hop, self.bins = size, hop, size * _TOP_HZ // RATE
        window = np.sin(np.pi * np.arange(size) / size) ** 2
        angles = 2 * np.pi * np.outer(np.arange(self.bins), np.arange(size) - size / 2) / size
        kernels = np.concatenate([np.cos(angles), -np.sin(angles)]) * window / np.linalg.norm(window)
        self.register_buffer("kernels", torch.tensor(kernels[:, None], dtype=torch.float32), persistent=False)

    def forward(self, samples: Tensor) -> tuple[Tensor, Tensor]:
        spectra = functional.conv1d(samples[:, None], self.kernels, None, self.hop, (self.size - self.hop) // 2).mT
        return spectra[..., : self.bins], spectra[..., self.bins :]


class Spectrum(nn.Module):
    """View the harmonics, in frames of 32 ms every 10 ms: (B, N) to (B, planes, N / 160, 224).

    With U = X / |X| the unit phasor of a bin, the phase planes are the real and imaginary parts of

        U(t, k) U*(t − 1, k) e^(−i ω_k hop)    how far the bin's frequency is from its centre
        U(t, k) U*(t, k − 1)                   when in the frame its energy arrives
    """

    turns: Tensor

    def __init__(self, magnitude: bool = True, phase: bool = True, flat: bool = False, floor: float = _FLOOR) -> None:
        super().__init__()
        self.fourier, self.magnitude, self.phase, self.flat, self.floor = Fourier(512, 160), magnitude, phase, flat, floor
        self.planes = magnitude * (1 + flat) + 4 * phase
        advances = 2 * torch.pi * torch.arange(self.fourier.bins) * self.fourier.hop / self.fourier.size
        self.register_buffer("turns", torch.stack([advances.cos(), advances.sin()]), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        real, imag = self.fourier(samples)
        powers, planes = real * real + imag * imag + self.floor, []
        if self.magnitude and self.flat:
            envelopes = _smoothed(logs := powers.log(), (1, 15))
            planes += [0.7 * (logs - envelopes), 0.15 * (envelopes - envelopes.mean(1, keepdim=True))]
        elif self.magnitude:
            planes += [(powers.log() + 4) / 4]
        if self.phase:
            phasors = [part * powers.rsqrt() for part in (real, imag)]
            earlier = [functional.pad(part, (0, 0, 1, 0))[:, :-1] for part in phasors]
            lower = [functional.pad(part, (1, 0))[..., :-1] for part in phasors]
            planes += _times_conjugate(_times_conjugate(phasors, earlier), list(self.turns))
            planes += _times_conjugate(phasors, lower)
        return torch.stack(planes, 1)


class Pulses(nn.Module):
    """View the glottal pulses, in frames of 8 ms every 1.25 ms: (B, N) to (B, 1, N / 20, 56)."""

    def __init__(self, flat: bool = False, floor: float = _FLOOR) -> None:
        super().__init__()
        self.fourier, self.flat, self.floor = Fourier(128, 20), flat, floor

    def forward(self, samples: Tensor) -> Tensor:
        real, imag = self.fourier(samples)
        logs = (real * real + imag * imag + self.floor).log()
        return (0.7 * (logs - _smoothed(logs, (21, 1))) if self.flat else (logs + 4) / 4)[:, None]


class Residual(nn.Module):
    """View the waveform with its spectral envelope divided out: (B, N) to (B, 1, N, 1)."""

    def __init__(self) -> None:
        super().__init__()
        self.fourier = Fourier(384, 128)

    def forward(self, samples: Tensor) -> Tensor:
        real, imag = (fourier := self.fourier)(samples)
        gains = (_smoothed(real * real + imag * imag, (1, 11)) + 2e-4).rsqrt()
        spectra = torch.cat([real * gains, imag * gains], 2).mT
        return functional.conv_transpose1d(spectra, fourier.kernels, None, fourier.hop, fourier.hop)[..., None]


def _smoothed(planes: Tensor, size: tuple[int, int]) -> Tensor:
    margins = (size[0] // 2, size[1] // 2)
    return functional.avg_pool2d(planes[:, None], size, 1, margins, count_include_pad=False)[:, 0]


def _times_conjugate(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    """Multiply one complex number by the conjugate of another, each given as its real and imaginary parts."""
    return [first[0] * second[0] + first[1] * second[1], first[1] * second[0] - first[0] * second[1]]


def _convolution(inputs: int, outputs: int, kernel: tuple[int, int], stride: tuple[int, int]) -> nn.Sequential:
    """Return a normalised convolution over time and frequency, whose output is smaller by its stride."""
    margins = ((kernel[0] - stride[0] + 1) // 2, (kernel[1] - stride[1] + 1) // 2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, margins, bias=False), nn.BatchNorm2d(outputs))


class Stage(nn.Module):
    """A strided convolution, and then a residual one unless `is_plain`."""

    def __init__(
        self, inputs: int, outputs: int, kernel: tuple[int, int], stride: tuple[int, int], is_plain: bool = False
    ) -> None:
        super().__init__()
        self.strided = _convolution(inputs, outputs, kernel, stride)
        self.residual = None if is_plain else _convolution(outputs, outputs, (5, 1) if kernel[1] == 1 else (3, 3), (1, 1))

    def forward(self, planes: Tensor) -> Tensor:
        planes = self.strided(planes).relu()
        return planes if self.residual is None else (planes + self.residual(planes)).relu()


class Branch(nn.Module):
    """A view, the stages that bring it to one column of `bands` for each step, and the logits: (B, N) to (B, S, 2)."""

    def __init__(self, view: nn.Module, stages: Sequence[Stage], bands: int, width: int = 128) -> None:
        super().__init__()
        self.view, self.stages = view, nn.Sequential(*stages)
        self.mixing, self.band_biases = nn.Conv2d(width, width, 1), nn.Parameter(torch.zeros(width, 1, bands))
        self.logits = nn.Sequential(nn.Conv1d(width, width, 3, padding=1), nn.ReLU(), nn.Conv1d(width, 2, 1))

    def forward(self, samples: Tensor) -> Tensor:
        with torch.autocast(samples.device.type, enabled=False):  # quiet bins lie far below bfloat16's rounding
            planes = self.view(samples)
        planes = self.stages(planes.contiguous(memory_format=torch.channels_last) if self.training else planes)
        return self.logits((self.mixing(planes) + self.band_biases).relu().mean(3)).mT


def _spectrum(width: int = 32, **options: bool) -> Branch:
    view = Spectrum(**options)
    stages = [Stage(view.planes, width, (4, 8), (2, 4)), Stage(width, 2 * width, (3, 3), (2, 2)), Stage(2 * width, 4 * width, (3, 3), (2, 2))]
    return Branch(view, stages, 14, 4 * width)


def _pulses(**options: bool) -> Branch:
    stages = [
        Stage(1, 24, (8, 4), (4, 2), is_plain=True),
        Stage(24, 48, (4, 3), (2, 2)),
        Stage(48, 72, (4, 3), (2, 2)),
        Stage(72, 128, (6, 3), (4, 2)),
    ]
    return Branch(Pulses(**options), stages, 4)


def _residual() -> Branch:
    widths = [1, 32, 64, 96, 128]
    stages = [Stage(widths[at], widths[at + 1], (8 if at else 32, 1), (4, 1), is_plain=not at) for at in range(4)]
    return Branch(Residual(), [*stages, Stage(128, 128, (5, 1), (5, 1))], 1)


BRANCHES: dict[str, Callable[[], nn.Module]] = {
    "spectrum": _spectrum,
    "flat": lambda: _spectrum(flat=True),
    "magnitude": lambda: _spectrum(phase=False),
    "flatmagnitude": lambda: _spectrum(phase=False, flat=True),
    "phase": lambda: _spectrum(magnitude=False),
    "pulses": _pulses,
    "flatpulses": lambda: _pulses(flat=True),
    "residual": _residual,
}


class Network(nn.Module):
    """The named branches side by side: chunks (B, N) to logits (B, S, branches, 2)."""

    def __init__(self, branches: Sequence[str]) -> None:
        super().__init__()
        self.branches = nn.ModuleDict({name: BRANCHES[name]() for name in branches})

    def forward(self, samples: Tensor) -> Tensor:
        emphasised = functional.pad(samples[:, 1:] - 0.9 * samples[:, :-1], (1, 0))
        levelled = emphasised * (emphasised.square().mean(1, keepdim=True) + 1e-20).rsqrt()
        return torch.stack([branch(levelled) for branch in self.branches.values()], 2)
