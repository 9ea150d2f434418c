"""Saying where in a recording the signs of synthesis lie."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from earwitness.audio.source import Audio
from earwitness.data.recording import Recording
from earwitness.evaluation.text import text_table
from earwitness.features.segments import no_speech_in
from earwitness.inference.embedding import Embedder
from earwitness.inference.sources import Source
from earwitness.model.model import Model
from earwitness.runtime.errors import DataError, ModelError
from earwitness.spoofing.base import Countermeasure

_LONGEST_GAP = 0.5  # seconds between two suspect windows that are merged
_MOST_ROWS, _MOST_STRETCHES = 30, 20  # that are printed
_LONGEST_BAR = 20


@dataclass(frozen=True)
class Stretch:
    """A stretch of a recording that the spoof detector scored: one window, or several that were merged.

    Attributes:
        start: Its start, in seconds from the start of the file, even if only a span of the file was read.
        end: Its end, likewise.
        llr: The log-likelihood ratio of bona fide against spoof. For merged windows it is the lowest of theirs.
    """

    start: float
    end: float
    llr: float

    def __str__(self) -> str:
        return f"{_clock(self.start)} to {_clock(self.end)}"


@dataclass(frozen=True)
class Detection:
    """The spoof check of one recording along time. Printing it gives a summary that fits a terminal.

    Attributes:
        llr: The recording's natural-log likelihood ratio of bona fide against spoof, as `System.detect` gives it.
        conclusion: `likely synthetic`, `some sign of synthesis` or `no sign of synthesis`.
        synthetic_below: The ratio below which a recording is likely synthetic, and a window is suspect.
        speech_seconds: The duration of the speech that was scored.
        suspect: The suspect windows, with neighbours merged.
        windows: Every window in time order. They may overlap, and may span pauses and repeated audio.
        model_fingerprint: The model's fingerprint.
    """

    llr: float
    conclusion: str
    synthetic_below: float
    speech_seconds: float
    suspect: tuple[Stretch, ...]
    windows: tuple[Stretch, ...]
    model_fingerprint: str

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as a dictionary, which is what `--json` prints."""
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            self.conclusion,
            f"  log-likelihood ratio {self.llr:+.2f} over {self.speech_seconds:.1f} s of speech; "
            f"below {self.synthetic_below:+.1f} is likely synthetic",
        ]
        if self.suspect and self.llr >= self.synthetic_below:
            lines.append("  among many windows of real speech a few may be suspect, so go by the recording's ratio")
        if shown := most_suspect(self.suspect, _MOST_STRETCHES):
            count = f", the {len(shown)} lowest of {len(self.suspect):,}" * (len(shown) < len(self.suspect))
            lines += ["", f"Suspect stretches{count}", self._table(shown)]
        else:
            lines.append("  no window is suspect by itself")
        size = math.ceil(len(self.windows) / _MOST_ROWS)
        groups = [_merged(self.windows[at : at + size]) for at in range(0, len(self.windows), size)]
        title = f"The lowest of every {size:,} windows; --json lists all {len(self.windows):,}"
        return "\n".join([*lines, "", title if size > 1 else "Windows", self._table(groups)])

    def _table(self, stretches: Sequence[Stretch]) -> str:
        """Tabulate stretches, each with a bar that has a mark for every unit of evidence of synthesis."""
        rows = text_table([[str(stretch), f"{stretch.llr:+.1f}"] for stretch in stretches]).splitlines()
        marks = ("#" if stretch.llr < self.synthetic_below else "." for stretch in stretches)
        lengths = (min(round(-stretch.llr), _LONGEST_BAR) for stretch in stretches)
        bars = zip(rows, marks, lengths, strict=True)
        return "\n".join(f"  {row}  {mark * length}".rstrip() for row, mark, length in bars)


def has_windows(model: Model) -> bool:
    """Return True if the model has a spoof detector that scores a recording in windows."""
    return model.detector is not None and type(model.detector.countermeasure).windows is not Countermeasure.windows


def timeline(model: Model, source: Source) -> Detection:
    """Score a recording and each of its windows."""
    detector, policy = model.checked_detector(), model.recipe.decision
    if not isinstance(source, Audio):
        raise DataError(f"{source.table.origin}: holds embeddings, which keep no times; a timeline needs the audio")
    if not has_windows(model):
        raise ModelError(
            f"{model.origin}: its {model.recipe.spoofing.detector} detector scores whole recordings and no windows, "
            "so it has no timeline"
        )
    embedder = replace(Embedder.of(model, detects=True, finds_repeats=policy.repeats), extractors=[])
    if not (segment := embedder.segment(Recording(str(source), source))).seconds:
        raise DataError(no_speech_in([str(source)]))
    llr = float(detector.llrs([segment], np.empty((1, 0)), np.array([segment.seconds]))[0])
    spans, llrs = detector.timeline(segment)
    times = (spans + (source.start or 0)).round(3).tolist()
    windows = tuple(Stretch(start, end, ratio) for (start, end), ratio in zip(times, llrs.tolist(), strict=True))
    suspect = _joined(window for window in windows if window.llr < policy.veto)
    seconds = round(segment.seconds, 3)
    return Detection(llr, policy.conclusion(llr), policy.veto, seconds, suspect, windows, model.fingerprint)


def most_suspect(stretches: Sequence[Stretch], most: int) -> list[Stretch]:
    """Select the stretches with the lowest ratios, in time order."""
    return sorted(sorted(stretches, key=lambda stretch: stretch.llr)[:most], key=lambda stretch: stretch.start)


def _joined(windows: Iterable[Stretch]) -> tuple[Stretch, ...]:
    """Merge the windows that overlap or nearly touch."""
    stretches: list[Stretch] = []
    for window in windows:
        is_near = stretches and window.start <= stretches[-1].end + _LONGEST_GAP
        stretches.append(_merged([stretches.pop(), window]) if is_near else window)
    return tuple(stretches)


def _merged(windows: Sequence[Stretch]) -> Stretch:
    return Stretch(windows[0].start, max(window.end for window in windows), min(window.llr for window in windows))


def _clock(seconds: float) -> str:
    """Write a time as `12:03.4`, or from an hour on as `1:12:03.4`."""
    minutes, tenths = divmod(round(10 * seconds), 600)
    return (f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)) + f":{tenths / 10:04.1f}"
