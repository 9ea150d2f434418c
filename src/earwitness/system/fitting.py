"""Fit the back end that `setup` puts on a pretrained encoder."""

from collections.abc import Sequence
from pathlib import Path

from earwitness.data.recording import Recording
from earwitness.model.detectors import with_detector_of
from earwitness.model.storage import BUNDLED, load_model
from earwitness.system.system import System
from earwitness.system.training import train
from earwitness.training.selection import select_speech


def fit_back_end(corpora: Sequence[list[Recording]], encoder: str | Path, resume: Path) -> System:
    """Fit and calibrate a system on a few hours of the corpora, keeping checkpoints in `resume`.

    `encoder` is the name of a published encoder, or an ONNX file. The corpora hold no spoofs, so the system gets the
    bundled model's spoof detector, which does not depend on the extractor.
    """
    model = train(*select_speech(corpora), recipe="neural", extractor=encoder, resume=resume).model
    return System(with_detector_of(load_model(BUNDLED), model))
