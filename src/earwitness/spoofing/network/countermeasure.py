"""The neural countermeasure, fused with the coherence discriminant and the excitation countermeasure's SVM."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from earwitness.backend.svm import Svm
from earwitness.features.frames import Analyser
from earwitness.features.segments import Segment
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError
from earwitness.runtime.parts import NamedArrays, below, named_arrays, restore
from earwitness.spoofing import base
from earwitness.spoofing.excitation import ExcitationCountermeasure, loud_windows
from earwitness.spoofing.excitation_features import ExcitationAnalyser, summarise
from earwitness.spoofing.network.analysers import SynthesisAnalyser
from earwitness.spoofing.network.discriminant import Discriminants
from earwitness.spoofing.network.fusion import BONA_FIDE, HELD_OUT, CueFusion, train_fusion

WINDOW_FRAMES = 40  # of the excitation's loud frames, which make 0.8 s


@dataclass(frozen=True, eq=False)
class NetworkCountermeasure(base.Countermeasure):
    """Score windows by a network, by their coherence and by their excitation, weighed by how degraded they are.

    The first column is fitted to the attacks that training saw, in voices that it did not. The second is fitted to the
    spoofs of held-out corpora, which stand for attacks that are yet to come.

    Attributes:
        synthesis: Runs the network's graph and the coherence discriminants.
        weights: The same network's weights by name, from which it can be fine-tuned.
        excitation: Computes the excitation cues.
        svm: Scores their summaries.
        fusion: Turns a window's cues into its two columns.
    """

    synthesis: SynthesisAnalyser
    weights: NamedArrays
    excitation: ExcitationAnalyser
    svm: Svm
    fusion: CueFusion

    kind = "network"
    columns = 2
    leaves_held_out = True

    @property
    def analysers(self) -> list[Analyser]:
        return [self.synthesis, self.excitation]

    @classmethod
    def train(cls, data: base.SpoofTrainingSet, recipe: base.CountermeasureRecipe) -> base.TrainedCountermeasure:
        """Train on all but the held-out corpora and the speakers who are set aside, and fuse on those.

        A start gives its discriminants as they are, and its network to fine-tune. With no updates that too stays as it
        is, and PyTorch is not needed.
        """
        from earwitness.spoofing.network.corpora import Corpora

        start, corpora = _checked_start(data.start, recipe), Corpora.of(data, recipe)
        if start and not recipe.network.updates:
            weights, graph = start.weights, start.synthesis.graph
        else:
            from earwitness.spoofing.network.training import train_network

            weights, graph = train_network(corpora, start.weights if start else None)
        discriminants = start.synthesis.discriminants if start else corpora.discriminants()
        excitation = ExcitationCountermeasure.train(corpora.vocoded(), recipe).countermeasure
        assert isinstance(excitation, ExcitationCountermeasure)
        synthesis = SynthesisAnalyser(graph, discriminants, recipe.features.sample_rate)
        unfused = cls(synthesis, weights, excitation.analyser, excitation.svm, CueFusion(np.empty(0)))

        def cues_of(segment: Segment) -> tuple[Floats, Floats]:
            return unfused.cues(windows := unfused.windows(segment)), np.array([window.seconds for window in windows])

        cues, seconds, families, sources = corpora.stretches(unfused.analysers, cues_of)
        fused = replace(unfused, fusion=train_fusion(cues, families, sources))
        calibrates = np.column_stack([families != HELD_OUT, np.isin(families, [BONA_FIDE, HELD_OUT])])
        return base.TrainedCountermeasure(fused, fused.fusion(cues), families == BONA_FIDE, seconds, calibrates)

    @classmethod
    def restore(cls, arrays: NamedArrays, recipe: base.CountermeasureRecipe) -> Self:
        rate, graph = recipe.features.sample_rate, arrays["network/graph"].tobytes()
        synthesis = SynthesisAnalyser(graph, restore(Discriminants, arrays, "discriminants"), rate)
        parts = restore(Svm, arrays, "svm"), restore(CueFusion, arrays, "fusion")
        return cls(synthesis, below(arrays, "weights"), ExcitationAnalyser(rate), *parts)

    def arrays(self) -> NamedArrays:
        weights = {f"weights/{name}": self.weights[name] for name in sorted(self.weights)}
        parts = {"discriminants": self.synthesis.discriminants, "svm": self.svm, "fusion": self.fusion}
        return {"network/graph": np.frombuffer(self.synthesis.graph, np.uint8), **weights, **named_arrays(parts)}

    def windows(self, segment: Segment) -> list[Segment]:
        return loud_windows(segment, self.excitation, WINDOW_FRAMES)

    def score(self, segments: Sequence[Segment], embeddings: Floats) -> Floats:
        return self.fusion(self.cues(segments))

    def cues(self, windows: Sequence[Segment]) -> Floats:
        """Return each window's score under the SVM, and the means of its steps' four scores, (W, 5)."""
        summaries = np.array([summarise(window.frames[self.excitation].values) for window in windows])
        steps = (window.frames[self.synthesis].values for window in windows)
        return np.column_stack([self.svm(summaries), [rows.sum(axis=0) / max(len(rows), 1) for rows in steps]])


def _checked_start(
    start: base.Countermeasure | None, recipe: base.CountermeasureRecipe
) -> NetworkCountermeasure | None:
    if start is None:
        return None
    if not isinstance(start, NetworkCountermeasure):
        raise DataError(f"network.start names {recipe.network.start}, whose detector is not a network")
    if (width := len(start.weights["stages.0.strided.0.weight"])) != recipe.network.width:
        raise DataError(f"network.start names {recipe.network.start}, so network.width must be {width}, as its is")
    return start
