"""Training a group's back ends, the shares in which their scores add, and the trials that calibrate them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np

from earwitness.backend.calibration import LabelledScores, subsystem_shares
from earwitness.backend.cross_validation import held_out_trials, out_of_domain_clusters, speaker_folds
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.training import train_backend
from earwitness.model.model import Subsystem
from earwitness.model.recipe import Recipe
from earwitness.runtime.errors import DataError
from earwitness.runtime.progress import captured_notes, stage
from earwitness.training.examples import Extraction

# Gives each subsystem's examples, from extractors that have not learned from the speakers who are held out.
Extract: TypeAlias = Callable[[Collection[str]], Sequence[Extraction]]


class TrainedGroup(NamedTuple):
    """The subsystems of one gender or of everyone, their examples, and each fold's trials under their joint score."""

    subsystems: list[Subsystem]
    examples: list[TrainingExamples]
    folds: list[LabelledScores]


def train_group(extract: Extract, recipe: Recipe) -> TrainedGroup:
    """Train the extractors and the back ends, and score held-out trials. A fold with too little data is passed over."""
    extractions, calibration = extract(()), recipe.calibration
    settings, examples = [part.backend for part in recipe.by_subsystem().values()], extractions[0].examples
    with stage("Back end", 1):
        pairs = zip(_for_back_ends(extractions, recipe), settings, strict=True)
        backends = [train_backend(data.examples, chosen, data.has_posterior) for data, chosen in pairs]

    speakers, folds = speaker_folds(examples, calibration.folds, recipe.seed), []
    clusters = out_of_domain_clusters(examples, speakers, recipe.seed) if speakers and calibration.strangers else []
    for number, fold in enumerate(speakers):
        with captured_notes(), suppress(DataError):
            held_out, trials = [fold, *clusters[number :: len(speakers)]], []
            unacquainted = extract(set(np.concatenate(held_out))) if calibration.retrain else extractions
            with stage(f"Trials for calibration, fold {number + 1}", 1):
                for data, chosen in zip(_for_back_ends(unacquainted, recipe), settings, strict=True):
                    scoring = recipe.scoring, recipe.seed, data.has_posterior
                    trials.append(held_out_trials(data.examples, data.posteriors, held_out, chosen, *scoring))
            folds.append(trials[0]._replace(scores=np.column_stack([part.scores for part in trials])))

    learns_shares = calibration.weigh_streams and len(backends) > 1
    shares = np.full(len(backends), 1 / len(backends))
    shares = subsystem_shares(LabelledScores.joined(folds)) if learns_shares and folds else shares
    parts = zip(extractions, backends, shares.tolist(), strict=True)
    return TrainedGroup(
        [Subsystem(data.extractor, backend, share if learns_shares else None) for data, backend, share in parts],
        [data.examples for data in extractions],
        [fold._replace(scores=fold.scores @ shares) for fold in folds],
    )


def _for_back_ends(extractions: Sequence[Extraction], recipe: Recipe) -> Iterator[Extraction]:
    """Leave out the spoofs, unless they are classes of their own in a joint system."""
    return (data.take(~data.examples.is_spoof | (recipe.spoofing.verifier == "joint")) for data in extractions)
