"""The neural countermeasure, fused with the excitation countermeasure's SVM."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from earwitness.augmentation.conditions import Condition
from earwitness.augmentation.library import SoundLibrary
from earwitness.audio.source import Audio
from earwitness.backend.svm import Svm
from earwitness.data.recording import Recording
from earwitness.features.frames import Analyser
from earwitness.features.segments import Segment
from earwitness.features.shards import note_unreadable
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import AudioError, DataError
from earwitness.runtime.parts import NamedArrays, below, named_arrays, restore
from earwitness.runtime.progress import stage
from earwitness.runtime.threads import map_recordings
from earwitness.spoofing import base
from earwitness.spoofing.excitation import ExcitationCountermeasure, loud_windows
from earwitness.spoofing.excitation_features import ExcitationAnalyser, summarise
from earwitness.spoofing.network.analyser import NetworkAnalyser
from earwitness.spoofing.network.fusion import CueFusion, train_fusion
from earwitness.spoofing.network.settings import RATE

WINDOW_FRAMES = 75  # of the excitation's loud frames, which make a second and a half
_SET_ASIDE = 10  # one speaker in this many
_CALIBRATION_SECONDS = 15  # that are read of each recording


@dataclass(frozen=True, eq=False)
class NetworkCountermeasure(base.Countermeasure):
    """Score windows by a network's branches and by the excitation's SVM, weighed by how degraded the speech is.

    The first column is fitted to the attacks that training saw, in voices that it did not. The second is fitted to the
    spoofs of held-out corpora, which stand for attacks that are yet to come.

    Attributes:
        network: Runs the network's graph.
        weights: The same network's weights by name, from which it can be fine-tuned.
        excitation: Computes the excitation cues.
        svm: Scores their summaries.
        fusion: Turns a window's cues into its two columns.
    """

    network: NetworkAnalyser
    weights: NamedArrays
    excitation: ExcitationAnalyser
    svm: Svm
    fusion: CueFusion

    kind = "network"
    columns = 2
    leaves_held_out = True

    @property
    def analysers(self) -> list[Analyser]:
        return [self.network, self.excitation]

    @classmethod
    def train(cls, data: base.SpoofTrainingSet, recipe: base.CountermeasureRecipe) -> base.TrainedCountermeasure:
        """Train on all but the held-out corpora and a tenth of the other speakers, and fuse on those."""
        held_out = set[str]().union(*data.held_out)
        corpora = [[r for r in data.recordings if str(r.speaker) in speakers] for speakers in data.held_out]
        others = [recording for recording in data.recordings if str(recording.speaker) not in held_out]
        is_aside = _set_aside(others)
        aside, learnt = ([r for r, flag in zip(others, is_aside, strict=True) if flag == side] for side in (True, False))
        weights, graph = _network(training := data._replace(recordings=learnt), recipe)
        excitation = ExcitationCountermeasure.train(training, recipe).countermeasure
        assert isinstance(excitation, ExcitationCountermeasure)
        network = NetworkAnalyser(graph, len(recipe.network.branches), recipe.features.sample_rate)
        unfused = cls(network, weights, excitation.analyser, excitation.svm, CueFusion(np.empty(0)))

        library = SoundLibrary.of(data.augmentation.sounds_from, learnt)
        parts = [_calibration_cues(unfused, corpus, data, library, recipe) for corpus in (aside, *corpora)]
        cues, seconds, is_bona_fide = map(np.concatenate, zip(*parts, strict=True))
        sources = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
        calibrates = np.column_stack([is_bona_fide | (sources == 0), is_bona_fide | (sources > 0)])
        fusion = train_fusion(cues, is_bona_fide, sources, calibrates)
        return base.TrainedCountermeasure(replace(unfused, fusion=fusion), fusion(cues), is_bona_fide, seconds, calibrates)

    @classmethod
    def restore(cls, arrays: NamedArrays, recipe: base.CountermeasureRecipe) -> Self:
        rate = recipe.features.sample_rate
        network = NetworkAnalyser(arrays["network/graph"].tobytes(), len(recipe.network.branches), rate)
        parts = restore(Svm, arrays, "svm"), restore(CueFusion, arrays, "fusion")
        return cls(network, below(arrays, "weights"), ExcitationAnalyser(rate), *parts)

    def arrays(self) -> NamedArrays:
        weights = {f"weights/{name}": self.weights[name] for name in sorted(self.weights)}
        graph = {"network/graph": np.frombuffer(self.network.graph, np.uint8)}
        return {**graph, **weights, **named_arrays({"svm": self.svm, "fusion": self.fusion})}

    def windows(self, segment: Segment) -> list[Segment]:
        return loud_windows(segment, self.excitation, WINDOW_FRAMES)

    def score(self, segments: Sequence[Segment], embeddings: Floats) -> Floats:
        return self.fusion(self.cues(segments))

    def cues(self, windows: Sequence[Segment]) -> Floats:
        """Return each window's mean logit under every branch, the SVM's score, and its logit of being degraded."""
        steps = [window.frames[self.network].values for window in windows]
        logits = np.array([rows.sum(axis=0) / max(len(rows), 1) for rows in steps])
        summaries = np.array([summarise(window.frames[self.excitation].values) for window in windows])
        return np.column_stack([logits[:, ::2], self.svm(summaries), logits[:, 1::2].mean(axis=1)])


def _set_aside(recordings: Sequence[Recording]) -> Flags:
    """Mark the recordings of a tenth of the speakers or, if that leaves either part too few, of half of them.

    The tenth depends on the speakers' names alone, so a network that is trained further has still not heard them.
    """
    names = ((recording.speaker or recording.id).encode(errors="replace") for recording in recordings)
    is_aside, labels = np.array([zlib.crc32(name) % _SET_ASIDE == 0 for name in names]), base.SpoofLabels.of(recordings)
    labels.check()
    least = np.bincount(2 * is_aside + labels.is_bona_fide, minlength=4).min()
    return is_aside if least >= base.LEAST_RECORDINGS else labels.halves()


def _network(data: base.SpoofTrainingSet, recipe: base.CountermeasureRecipe) -> tuple[NamedArrays, bytes]:
    """Return the network's weights and graph. With no updates they are the start's, and PyTorch is not needed."""
    settings, start = recipe.network, data.start
    if start is not None and not isinstance(start, NetworkCountermeasure):
        raise DataError(f"network.start names {settings.start}, whose detector is not a network")
    if start and {name.split(".")[1] for name in start.weights} != set(settings.branches):
        raise DataError(f"network.start names {settings.start}, whose network has other branches than network.branches")
    if start and not settings.updates:
        return start.weights, start.network.graph
    from earwitness.spoofing.network.training import train_network

    return train_network(data, recipe, start.weights if start else None)


def _calibration_cues(
    countermeasure: NetworkCountermeasure,
    recordings: Sequence[Recording],
    data: base.SpoofTrainingSet,
    library: SoundLibrary,
    recipe: base.CountermeasureRecipe,
) -> tuple[Floats, Floats, Flags]:
    """Return the mean cues (N, C), the seconds and the class of stretches of a sample of these recordings."""
    chosen = [recordings[row] for row in base.SpoofLabels.of(recordings).sample(recipe.spoofing.recordings, recipe.seed)]
    stretches_of = partial(_stretches, countermeasure, library, data.augmentation.kinds, recipe)
    results = []
    with stage("Calibrating the detector", len(chosen)) as advance:
        for result in map_recordings(stretches_of, chosen):
            results.append(result)
            advance(1)
    causes = [result if isinstance(result, str) else None for result in results]
    note_unreadable([cause for cause in causes if cause], len(chosen))
    if data.skipped is not None:
        data.skipped.add(zip(chosen, causes, strict=True))
    rows = [(*row, r.attack is None) for r, rows in zip(chosen, results, strict=True) if isinstance(rows, list) for row in rows]
    if not rows:
        raise DataError("a held-out corpus has no speech")
    cues, seconds, is_bona_fide = map(np.array, zip(*rows, strict=True))
    return cues, seconds, is_bona_fide


def _stretches(
    countermeasure: NetworkCountermeasure,
    library: SoundLibrary,
    kinds: Sequence[str],
    recipe: base.CountermeasureRecipe,
    recording: Recording,
) -> list[tuple[Floats, float]] | str:
    """Return the mean cues and the seconds of the whole and of one window, as it is and in a random condition."""
    try:
        samples = recording.audio.head(RATE, _CALIBRATION_SECONDS)
    except AudioError as error:
        return str(error)
    rng, rows = np.random.default_rng([recipe.seed, zlib.crc32(samples.tobytes())]), []
    for signal in (samples, Condition.draw(rng, library, kinds)(samples, RATE, rng)):
        if (segment := Segment.of(Audio((signal, RATE)), recipe.features, countermeasure.analysers)).seconds:
            cues = countermeasure.cues(windows := countermeasure.windows(segment))
            rows += [(cues.mean(axis=0), segment.seconds), (cues[at := rng.integers(len(cues))], windows[at].seconds)]
    return rows
