"""The object through which Python programs use a trained model.

Methods that read or write tables import their modules when called, so that `compare` never waits for Polars.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.embeddings import Embeddings, as_embeddings, is_embeddings_file
from earwitness.evaluation.metrics import Costs
from earwitness.features.segments import check_some_speech
from earwitness.inference.embedding import embed_recordings
from earwitness.inference.sources import SpeechLike, StoredEmbedding, one_source, stored_in
from earwitness.inference.timeline import Detection, timeline
from earwitness.inference.verdicts import Terms, Verdict, compare, decision_threshold
from earwitness.model.bundled import EarlierModel, choose_model
from earwitness.model.default import load_default, load_named
from earwitness.model.detectors import with_detector_of
from earwitness.model.encoders import ExtractorLike
from earwitness.model.model import Model, Provenance
from earwitness.model.recipe import Recipe
from earwitness.model.storage import save_model
from earwitness.runtime.errors import DataError
from earwitness.runtime.files import PathLike
from earwitness.runtime.workers import ClusterLike, running_on

if TYPE_CHECKING:
    from earwitness.data.scores import Scores
    from earwitness.data.trials import EnrolmentLike, TrialsLike


@dataclass(frozen=True, eq=False)
class System:
    """A trained speaker-verification system, as `train` and `load` return it.

    It never changes, so threads may share it. `calibrate`, `adapt` and `with_detector` return a new one.

    Attributes:
        model: The fitted parts, as plain data.
        earlier: The models that take its place for embeddings and voiceprints that they made. `load()` with no path
            gives it every model that was bundled or that `setup` fitted, and any other system has none.
        reason: Which model `load()` with no path chose, and why. It is None for any other system.
    """

    model: Model
    earlier: tuple[EarlierModel, ...] = field(default=(), repr=False)
    reason: str | None = field(default=None, repr=False)

    @property
    def recipe(self) -> Recipe:
        """Every setting with which it was trained and scores."""
        return self.model.recipe

    @property
    def provenance(self) -> Provenance:
        """What it was trained on."""
        return self.model.provenance

    @property
    def fingerprint(self) -> str:
        """A digest of the fitted parts and the settings that a score or a verdict depends on."""
        return self.model.fingerprint

    def compare(
        self,
        first: SpeechLike,
        second: SpeechLike,
        *,
        costs: Costs | None = None,
        threshold: float | None = None,
        spoof_check: bool = True,
        spoof_share: float | None = None,
    ) -> Verdict:
        """Decide whether two recordings are of the same person.

        Args:
            first: The known recording: a path, a file's bytes, an open binary file, `(samples, rate)`, an `Audio`,
                or one stored embedding.
            second: The questioned recording, in any of the same forms.
            costs: The prior and the costs that set the threshold, which by default is ln 99.
            threshold: The least `llr` for an accept, on the scale of `score`, in place of `costs`.
            spoof_check: Whether to allow for synthetic speech, if the model has a spoof detector.
            spoof_share: The prior share of spoofs among the trials to reject, if not the recipe's. Raise it if you
                expect attacks.

        Returns:
            The verdict, which is true only for an accept.

        Raises:
            EarwitnessError: A recording cannot be read, the model has no calibration, both `costs` and `threshold`
                are given, or `spoof_share` is not between 0 and 1 or has no spoof check to act on.
        """
        terms = Terms(decision_threshold(costs, threshold), spoof_check, spoof_share)
        sources = [one_source(first), one_source(second)]
        stored = extractors_of(sources)
        return compare(choose_model(self.model, self.earlier, stored, for_audio=len(stored) < 2), sources, terms)

    def embed(
        self,
        data: CorpusLike,
        *,
        covariances: bool = False,
        channel: int | None = None,
        skip_unreadable: bool = False,
        cluster: ClusterLike | None = None,
        device: str | None = None,
    ) -> Embeddings:
        """Turn recordings into embeddings.

        Args:
            data: A file, a folder, a manifest, a Kaldi directory, a list of files, or a mapping from id to audio.
            covariances: Whether to add each embedding's posterior covariance.
            channel: The channel, from 1, of recordings that name none.
            skip_unreadable: Whether to take an unreadable recording as one with no speech, and not as an error.
            cluster: `"local"`, the address of a Dask scheduler, or a Dask client, to work on.
            device: Where the arithmetic runs: `cpu`, `cuda` or `cuda:N`.

        Returns:
            A row for each recording, with its labels. A recording with no speech has zeros and 0 seconds.

        Raises:
            EarwitnessError: A recording cannot be read, none has speech, or the model takes no audio.
        """
        if is_embeddings_file(data):
            raise DataError(f"{data}: holds embeddings already")
        recordings = read_corpus(data, channel)
        with running_on(cluster, device):
            table = embed_recordings(self.model, recordings, True, covariances, skip_unreadable)
        check_some_speech(recordings, table.seconds, "stored as zeros with 0 seconds")
        return table

    def score(
        self,
        data: CorpusLike | Embeddings,
        trials: TrialsLike,
        enroll: EnrolmentLike | None = None,
        *,
        method: str | None = None,
        settings: Mapping[str, object] | None = None,
        calibrated: bool = True,
        spoof_check: bool = True,
        spoof_share: float | None = None,
        channel: int | None = None,
        skip_unreadable: bool = False,
        cluster: ClusterLike | None = None,
        device: str | None = None,
    ) -> Scores:
        """Score trials as natural-log likelihood ratios.

        If the model has a spoof detector, a ratio is of this speaker, bona fide, against someone else or a spoof.

        Args:
            data: The recordings, as for `embed`, or their stored embeddings.
            trials: A trial list, or `(model, test)` pairs.
            enroll: An enrolment list, or a mapping from each model to its recordings' ids. Without it, a model is the
                recording that has its id.
            method: A scoring method other than the recipe's, such as `cosine`. The scores are then raw.
            settings: Changes to the scoring, such as `{"scoring.propagation": "pln"}`. The scores are then raw.
            calibrated: Whether to calibrate the scores.
            spoof_check: Whether to include the spoof detector.
            spoof_share: As for `compare`.
            channel: As for `embed`.
            skip_unreadable: As for `embed`.
            cluster: As for `embed`.
            device: As for `embed`.

        Returns:
            The scores in the trials' order. A trial with no speech on one side scores 0, and a note names it.

        Raises:
            EarwitnessError: A list or a recording cannot be read, an id is missing, or the embeddings do not fit.
        """
        from earwitness.data.trials import read_trials
        from earwitness.inference.scoring import TrialData, score_trials, scoring_settings

        model = self._model_for(data := as_embeddings(data) or data)
        scoring = scoring_settings(model, method, settings)
        with running_on(cluster, device):
            given = TrialData(data, read_trials(trials), enroll, channel, skip_unreadable)
            return score_trials(model, given, scoring, calibrated, spoof_check, spoof_share)

    def detect(
        self,
        data: CorpusLike | Embeddings,
        *,
        channel: int | None = None,
        skip_unreadable: bool = False,
        cluster: ClusterLike | None = None,
        device: str | None = None,
    ) -> Scores:
        """Score recordings as bona fide or spoofed.

        Args:
            data: The recordings, as for `embed`, or their stored embeddings.
            channel: As for `embed`.
            skip_unreadable: As for `embed`.
            cluster: As for `embed`.
            device: As for `embed`.

        Returns:
            Each recording's natural-log likelihood ratio of bona fide against spoof, which is 0 with no speech. The
            table's column `conclusion` puts it into words.

        Raises:
            EarwitnessError: The model has no spoof detector, a recording cannot be read, or none has speech.
        """
        from earwitness.inference.detection import detect

        model = self._model_for(data := as_embeddings(data) or data)
        with running_on(cluster, device):
            return detect(model, data, channel, skip_unreadable)

    def timeline(self, audio: SpeechLike) -> Detection:
        """Check one recording for synthesis, and say where the signs lie.

        Args:
            audio: A path, a file's bytes, an open binary file, `(samples, rate)`, or an `Audio`.

        Returns:
            The recording's ratio and conclusion, the times and the ratio of each window, and the suspect stretches.

        Raises:
            EarwitnessError: The recording cannot be read, has no speech or is a stored embedding, or the model has no
                spoof detector that scores windows.
        """
        return timeline(self.model, StoredEmbedding(table) if (table := stored_in(audio)) else one_source(audio))

    def with_detector(self, detector: System | PathLike) -> System:
        """Put another model's spoof detector into this one, in place of any that it has.

        The detector brings its recipe's settings, such as the spoof share and the veto, and its list of attacks.
        Voiceprint stores and embeddings that this system made open under the new one.

        Args:
            detector: A system or a model file that has a detector, with or without a verifier, or `"bundled"`.

        Returns:
            A system with this one's verifier and that detector.

        Raises:
            ModelError: This system has no verifier or takes no audio, or that one has no detector, or its detector
                depends on a verifier, a sample rate or features that this system lacks.
        """
        donor = detector.model if isinstance(detector, System) else load_named(detector)
        return System(with_detector_of(donor, self.model))

    def calibrate(
        self,
        data: CorpusLike | Embeddings,
        trials: TrialsLike,
        enroll: EnrolmentLike | None = None,
        *,
        method: str | None = None,
        settings: Mapping[str, object] | None = None,
        channel: int | None = None,
        skip_unreadable: bool = False,
    ) -> System:
        """Fit the calibration to labelled trials of your own.

        Args:
            data: As for `score`.
            trials: Trials that are labelled as target or non-target. Any spoofed ones are left out.
            enroll: As for `score`.
            method: A scoring method for the new system to use from now on.
            settings: Changes to the scoring settings for the new system to use from now on.
            channel: As for `embed`.
            skip_unreadable: As for `embed`.

        Returns:
            A system with the new calibration.

        Raises:
            EarwitnessError: The trials are too few, have no labels, or do not tell speakers apart.
        """
        from earwitness.data.trials import read_trials
        from earwitness.inference.scoring import TrialData, scoring_settings
        from earwitness.training.calibration import recalibrate

        model = self._model_for(data := as_embeddings(data) or data)
        given = TrialData(data, read_trials(trials).bona_fide(), enroll, channel, skip_unreadable)
        return System(recalibrate(model, given, scoring_settings(model, method, settings)))

    def adapt(
        self,
        data: CorpusLike | Embeddings | None = None,
        *,
        labelled: CorpusLike | Embeddings | None = None,
        weight: float | None = None,
        channel: int | None = None,
        skip_unreadable: bool = False,
        cluster: ClusterLike | None = None,
        device: str | None = None,
    ) -> System:
        """Adapt the back ends to another domain, such as your microphones or your language.

        Args:
            data: Audio or embeddings of many people from the domain. Any labels are ignored.
            labelled: Audio or embeddings of a few known speakers from it, with two or more recordings each.
            weight: How far to trust those speakers, from 0 to 1. By default it goes by their number.
            channel: As for `embed`.
            skip_unreadable: As for `embed`.
            cluster: As for `embed`.
            device: As for `embed`.

        Returns:
            The adapted system.

        Raises:
            EarwitnessError: There is too little speech, or the labelled data lack speakers.
        """
        from earwitness.training.adaptation import adapt

        data, labelled = as_embeddings(data) or data, as_embeddings(labelled) or labelled
        with running_on(cluster, device):
            return System(adapt(self._model_for(data, labelled), data, labelled, weight, channel, skip_unreadable))

    def save(self, path: PathLike, *, force: bool = False) -> None:
        """Write the model file, whole or not at all.

        Args:
            path: The file, which by convention ends in `.safetensors`.
            force: Whether to replace a file that holds something other than a model.

        Raises:
            EarwitnessError: The file cannot be written, or is of another kind.
        """
        save_model(self.model, path, force)

    def describe(self) -> str:
        """Describe the model, as `earwitness info` does.

        Returns:
            Why it is in use if it is the default, its sizes and its training data as comments, and then its recipe.
            It is valid TOML to train from again.
        """
        return (f"# {self.reason}\n" if self.reason else "") + self.model.describe()

    def _model_for(self, *inputs: object) -> Model:
        """Return the model for these inputs, which is an earlier one if it made the embeddings among them."""
        return choose_model(self.model, self.earlier, extractors_of(inputs))


def extractors_of(inputs: Iterable[object]) -> list[tuple[str, str | None]]:
    """Return the origin and the extractor's fingerprint of each input that is stored embeddings."""
    tables = (item.table if isinstance(item, StoredEmbedding) else item for item in inputs)
    return [(table.origin, table.extractor) for table in tables if isinstance(table, Embeddings)]


def load(path: PathLike | None = None, extractor: ExtractorLike | None = None) -> System:
    """Open a model.

    Args:
        path: A model file, or `"bundled"` for the bundled model. With none, the default model is opened: the one that
            `EARWITNESS_MODEL` names, or else the one that `setup` fitted, or else the bundled one. Embeddings or
            voiceprints that an earlier default made are then scored with that model, with a note.
        extractor: The Python callable that the model was trained with, or its ONNX file in another place. For a model
            with several encoders, give a mapping from subsystem to either.

    Returns:
        The system.

    Raises:
        ModelError: The file is missing, damaged, or from a newer earwitness. No other model takes its place.
    """
    if path is not None:
        return System(load_named(path, extractor))
    default = load_default(extractor)
    return System(default.model, default.earlier, default.reason)
