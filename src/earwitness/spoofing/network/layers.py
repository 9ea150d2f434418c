"""The layers of the neural countermeasure, in PyTorch. Only training imports this.

A small convolutional network reads a spectrogram that resolves the harmonics. It sees about half a second at a time, so
that it learns how speech is rendered, and not who speaks or what is said. It sees neither the gain, nor the long-term
spectrum, nor anything above 7 kHz, where resamplers leave marks of their own.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_SIZE, _HOP, _BINS = 512, 160, 224
_ENVELOPE_BINS = 15
_FLOOR = 1e-6  # of a bin's power, relative to the mean power of the samples


class Spectrogram(nn.Module):
    """Split the log power L(t, k) of 32 ms frames into its fine structure and its moving envelope.

        E = L averaged over 15 bins        planes = [0.7 (L − E), 0.15 (E − E's mean over time)]

        samples   (B, N)
        planes    (B, 2, N / 160, 224)

    The transform is a convolution, which ONNX Runtime runs faster than it runs its own.
    """

    kernels: Tensor
    smoothing: Tensor

    def __init__(self) -> None:
        super().__init__()
        window = np.sin(np.pi * np.arange(_SIZE) / _SIZE) ** 2
        angles = 2 * np.pi * np.outer(np.arange(_BINS), np.arange(_SIZE)) / _SIZE
        kernels = np.concatenate([np.cos(angles), np.sin(angles)])[:, None] * window / np.linalg.norm(window)
        is_near = np.abs(np.arange(_BINS)[:, None] - np.arange(_BINS)) <= _ENVELOPE_BINS // 2
        self.register_buffer("kernels", torch.tensor(kernels, dtype=torch.float32), persistent=False)
        self.register_buffer("smoothing", torch.tensor(is_near / is_near.sum(0), dtype=torch.float32), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        emphasised = functional.pad(samples[:, 1:] - 0.9 * samples[:, :-1], (1, 0))
        levelled = emphasised * (emphasised.square().mean(1, keepdim=True) + 1e-20).rsqrt()
        parts = functional.conv1d(levelled[:, None], self.kernels, None, _HOP, (_SIZE - _HOP) // 2)
        squares = parts * parts
        logs = (squares[:, :_BINS] + squares[:, _BINS:] + _FLOOR).log().mT
        envelopes = logs @ self.smoothing
        return torch.stack([0.7 * (logs - envelopes), 0.15 * (envelopes - envelopes.mean(1, keepdim=True))], 1)


class Stage(nn.Module):
    """A convolution over time and frequency whose output is smaller by its stride, and then a residual one."""

    def __init__(self, inputs: int, outputs: int, kernel: tuple[int, int], stride: tuple[int, int]) -> None:
        super().__init__()
        margins = ((kernel[0] - stride[0] + 1) // 2, (kernel[1] - stride[1] + 1) // 2)
        strided = nn.Conv2d(inputs, outputs, kernel, stride, margins, bias=False)
        self.strided = nn.Sequential(strided, nn.BatchNorm2d(outputs), nn.ReLU())
        self.residual = nn.Sequential(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, planes: Tensor) -> Tensor:
        planes = self.strided(planes)
        return (planes + self.residual(planes)).relu()


class Network(nn.Module):
    """Give every 80 ms step its logit of being bona fide: samples (B, N) to logits (B, N / 1280).

    Three stages of `width`, twice and four times as many channels bring each step to 14 bands, which are then averaged.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.spectrogram, last = Spectrogram(), 4 * width
        self.stages = nn.Sequential(
            Stage(2, width, (4, 8), (2, 4)),
            Stage(width, 2 * width, (3, 3), (2, 2)),
            Stage(2 * width, last, (3, 3), (2, 2)),
        )
        self.mixing, self.band_biases = nn.Conv2d(last, last, 1), nn.Parameter(torch.zeros(last, 1, _BINS // 16))
        self.logits = nn.Sequential(nn.Conv1d(last, last, 3, padding=1), nn.ReLU(), nn.Conv1d(last, 1, 1))

    def forward(self, samples: Tensor) -> Tensor:
        with torch.autocast(samples.device.type, enabled=False):  # quiet bins lie far below bfloat16's rounding
            planes = self.spectrogram(samples)
        planes = self.stages(planes.contiguous(memory_format=torch.channels_last) if self.training else planes)
        return self.logits((self.mixing(planes) + self.band_biases).relu().mean(3))[:, 0]
