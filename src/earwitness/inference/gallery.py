"""Enrolled speakers, and their raw scores against tests, summed over a model's subsystems.

Where a model has a group of subsystems for each gender, a speaker is scored in the group whose UBMs fit the
enrolment speech best, so no labels are needed.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from earwitness.backend.back_end import EnrolledSpeakers, ScoringSettings
from earwitness.backend.condition_calibration import Conditions
from earwitness.backend.quality import Quality
from earwitness.backend.scoring import Pairs, occurring
from earwitness.inference.preparation import PreparedEmbeddings
from earwitness.model.model import Model
from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.progress import Advance, no_progress


@dataclass(frozen=True, eq=False)
class Gallery:
    """M enrolled speakers, ready for any tests.

    Attributes:
        model: The model, which has S subsystems.
        enrolled: Each subsystem's speakers, or None if it has none.
        places: Each speaker's index (S, M) among those, or −1 if they have no speech or are in another group.
        conditions: Each speaker's total speech and mean quality.
        countermeasure_llrs: The lowest ratio (M,) among each speaker's recordings, or None with no spoof check.
    """

    model: Model
    enrolled: list[EnrolledSpeakers | None]
    places: Integers
    conditions: Conditions
    countermeasure_llrs: Floats | None

    @classmethod
    def of(
        cls,
        model: Model,
        embeddings: PreparedEmbeddings,
        rows: Integers,
        model_index: Integers,
        settings: ScoringSettings | None = None,
        moments: Floats | None = None,
    ) -> Self:
        """Enrol speaker `model_index[i]` with row `rows[i]` of the embeddings.

        `settings` are the recipe's unless given. The `moments` of an earlier gallery of the same speakers spare
        scoring the cohort again.
        """
        count, has_speech = int(model_index.max()) + 1, embeddings.seconds[rows] > 0
        rows, model_index, settings = rows[has_speech], model_index[has_speech], settings or model.recipe.scoring
        seconds = np.bincount(model_index, embeddings.seconds[rows], count).astype(float)
        chosen = best_groups(model, embeddings, rows, model_index, count)

        places, enrolled = np.full((len(model.groups), count), -1, np.int32), list[EnrolledSpeakers | None]()
        for at, (subsystem, group) in enumerate(zip(model.subsystems.values(), model.groups, strict=True)):
            inside = (chosen == group) & (seconds > 0)
            places[at, inside], members = np.arange(inside.sum()), inside[model_index]
            vectors, speakers = embeddings.subsystems[at][rows[members]], places[at, model_index[members]]
            known = None if moments is None else moments[inside, at].T
            enrolled.append(subsystem.backend.enrol(vectors, speakers, settings, known) if inside.any() else None)

        recordings, llrs = conditions_of(model, embeddings, rows), None
        quality = recordings.quality.pooled(recordings.seconds, model_index, count)
        conditions = Conditions(seconds, quality, np.bincount(model_index, recordings.is_narrow_band, count) > 0)
        if embeddings.countermeasure_llrs is not None:
            np.minimum.at(llrs := np.full(count, np.inf), model_index, embeddings.countermeasure_llrs[rows])
        return cls(model, enrolled, places, conditions, llrs)

    @property
    def seconds(self) -> Floats:
        return self.conditions.seconds

    @property
    def moments(self) -> Floats:
        """The mean and the deviation (M, S, 2) of each speaker's scores against each subsystem's cohort."""
        moments = np.zeros((*self.places.T.shape, 2))
        for at, speakers in enumerate(self.enrolled):
            if speakers and speakers.moments is not None:
                moments[self.places[at] >= 0, at] = speakers.moments.T
        return moments

    def scores(
        self, embeddings: PreparedEmbeddings, tests: Integers, pairs: Pairs, advance: Advance = no_progress
    ) -> Floats:
        """Return raw scores, with 0 for trials that lack speech. `pairs.tests` count among the rows in `tests`."""
        scores, has_speech = np.zeros(len(pairs.models)), embeddings.seconds[tests] > 0
        even = len(set(self.model.groups)) / len(self.enrolled)
        parts = zip(self.model.subsystems.values(), embeddings.subsystems, self.places, self.enrolled, strict=True)
        for subsystem, vectors, places, speakers in parts:
            has_everyone, trials = places.min() >= 0, np.ones(len(scores), bool)
            if not (has_everyone and has_speech.all()):
                trials = (places >= 0)[pairs.models] & has_speech[pairs.tests]
            if speakers and trials.any():
                chosen = pairs.take(trials)
                rows, among_tested = occurring(chosen.tests)
                asked = Pairs(chosen.models if has_everyone else places[chosen.models], among_tested)
                raw = subsystem.backend.test(speakers, vectors[tests[rows]], asked, lambda n: advance(round(n * even)))
                scores[slice(None) if chosen is pairs else trials] += (subsystem.share or even) * raw
        return scores


def conditions_of(model: Model, embeddings: PreparedEmbeddings, rows: Integers) -> Conditions:
    """Measure the quality of these rows, each under the group of subsystems that fits it best."""
    in_group = best_groups(model, embeddings, rows, np.arange(len(rows)), len(rows))[:, None] == model.groups
    parts = zip(model.subsystems.values(), embeddings.subsystems, strict=True)
    qualities = [subsystem.backend.quality(vectors[rows]) for subsystem, vectors in parts]
    quality = Quality.joint(qualities, in_group / in_group.sum(axis=1, keepdims=True))
    return Conditions(embeddings.seconds[rows], quality, embeddings.is_narrow_band[rows])


def best_groups(
    model: Model, embeddings: PreparedEmbeddings, rows: Integers, model_index: Integers, count: int
) -> NDArray[np.str_]:
    """Return, for each of `count` speakers, the group of subsystems whose UBMs fit their rows best."""
    if len(names := np.unique(model.groups)) == 1:
        return names.repeat(count)
    totals = (embeddings.log_likelihoods * embeddings.seconds[:, None])[rows] @ (np.c_[model.groups] == names)
    return names[np.argmax([np.bincount(model_index, column, count) for column in totals.T], axis=0)]
