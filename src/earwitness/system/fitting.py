"""Fit the back end that `setup` puts on a pretrained encoder."""

from collections.abc import Sequence
from pathlib import Path

from earwitness.data.recording import Recording
from earwitness.system.system import System
from earwitness.system.training import train


def fit_back_end(corpora: Sequence[list[Recording]], encoder: str | Path, resume: Path) -> System:
    """Fit and calibrate a system on the corpora, keeping checkpoints in `resume`.

    `encoder` is the name of a published encoder, or an ONNX file.
    """
    return train(*corpora, recipe="neural", extractor=encoder, resume=resume)
