"""A trained system: what it holds, and what it does."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, TypeAlias

from pydantic import Field

from earwitness.backend.back_end import Method
from earwitness.backend.calibration import Calibrator
from earwitness.backend.svm import Svm
from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.embeddings import Embeddings, is_embeddings_file
from earwitness.evaluation.metrics import DEFAULT_COSTS, Costs
from earwitness.model.recipe import Recipe
from earwitness.runtime.errors import DataError, ModelError, first_few
from earwitness.runtime.files import PathLike
from earwitness.runtime.settings import Settings
from earwitness.runtime.workers import ClusterLike, running_on
from earwitness.spoofing.detector import Detector
from earwitness.system.embedding import embed_recordings, no_speech_in, note_no_speech
from earwitness.system.stream import Embedder, Stream

if TYPE_CHECKING:
    from earwitness.data.scores import Scores
    from earwitness.data.trials import EnrolmentLike, TrialsLike
    from earwitness.system.sources import SpeechLike
    from earwitness.verdicts import Verdict

ScoringMethod: TypeAlias = Literal[Method, "gmm-ubm"]


class Provenance(Settings):
    """What a system was trained on. ``extractor`` is the fingerprint that its embeddings carry.

    ``narrow_band`` is true if it was calibrated mostly on narrow-band speech. ``attacks`` are those that its
    detector has seen. ``variance`` is the median total of its embeddings' own, if they had those and no durations.
    """

    version: str
    speakers: int
    recordings: int
    skipped: int
    speech_seconds: float
    extractor: str | None
    calibration: str | None = None
    narrow_band: bool = False
    variance: float = 0
    attacks: list[str] = Field(default_factory=list)
    adaptations: list[str] = Field(default_factory=list)


@dataclass(frozen=True, eq=False)
class System:
    """Made by ``train`` or ``load``. It never changes, so threads may share it.

    ``calibrators`` go by how many sides of a trial are narrow-band. That for 0 serves where there is no other.
    ``gate`` tells speech from music.
    """

    recipe: Recipe = field(repr=False)
    streams: Mapping[str, Stream] = field(repr=False)
    calibrators: Mapping[int, Calibrator] = field(repr=False)
    provenance: Provenance
    detector: Detector | None = field(default=None, repr=False)
    gate: Svm | None = field(default=None, repr=False)
    origin: str = "the model"
    sha256: str | None = field(default=None, repr=False)

    def compare(
        self, first: "SpeechLike", second: "SpeechLike", *, costs: Costs = DEFAULT_COSTS, spoof_check: bool = True
    ) -> "Verdict":
        """Is the second recording of the person in the first? ``costs`` set the threshold, by default ln 99."""
        from earwitness.verdicts import compare

        return compare(self, first, second, costs, spoof_check)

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
        """Embed a file, a folder, a manifest, a list of files or a mapping from id to audio.

        ``covariances`` adds each vector's posterior covariance. ``channel`` serves recordings that name none.
        An unreadable recording is an error, unless ``skip_unreadable`` has it taken as one with no speech.
        """
        if is_embeddings_file(data):
            raise DataError(f"{data}: holds embeddings already")
        recordings = read_corpus(data, channel)
        with running_on(cluster, device):
            embeddings = embed_recordings(self, recordings, True, covariances, skip_unreadable)
        silent = [each for each, heard in zip(recordings, embeddings.has_speech, strict=True) if not heard]
        if len(silent) == len(recordings):
            raise DataError(no_speech_in(silent))
        note_no_speech(silent, "stored as zeros with 0 seconds")
        return replace(embeddings, extractor=self.provenance.extractor)

    def score(
        self,
        data: CorpusLike | Embeddings,
        trials: "TrialsLike",
        enroll: "EnrolmentLike | None" = None,
        *,
        method: ScoringMethod | None = None,
        settings: Mapping[str, object] | None = None,
        calibrated: bool = True,
        spoof_check: bool = True,
        channel: int | None = None,
        skip_unreadable: bool = False,
        cluster: ClusterLike | None = None,
        device: str | None = None,
    ) -> "Scores":
        """Score trials, in their order, on audio or stored embeddings, as natural-log likelihood ratios.

        ``enroll`` gives each model its recordings; without it, a model is the recording with its id.
        ``method`` and ``settings``, such as ``{"scoring.propagation": "pln"}``, depart from the recipe, and
        then the scores are raw. A trial with no speech on one side scores 0 and is named. If the model has a spoof
        detector, the ratio is of this speaker, bona fide, against someone else or a spoof, unless ``spoof_check``
        is off.
        """
        from earwitness.system.scoring import Request, score_trials

        request = Request(data, trials, enroll, method, settings, channel, skip_unreadable, spoof_check)
        with running_on(cluster, device):
            return score_trials(self, request, calibrated)

    def detect(
        self,
        data: CorpusLike | Embeddings,
        *,
        channel: int | None = None,
        skip_unreadable: bool = False,
        cluster: ClusterLike | None = None,
        device: str | None = None,
    ) -> "Scores":
        """Each recording's natural-log likelihood ratio of bona fide against spoof. With no speech it is 0."""
        from earwitness.system.detection import detect

        with running_on(cluster, device):
            return detect(self, data, channel, skip_unreadable)

    def calibrate(
        self,
        data: CorpusLike | Embeddings,
        trials: "TrialsLike",
        enroll: "EnrolmentLike | None" = None,
        *,
        method: Method | None = None,
        settings: Mapping[str, object] | None = None,
        channel: int | None = None,
        skip_unreadable: bool = False,
    ) -> "System":
        """A copy of this system whose calibration is fitted to labelled trials of your own.

        ``method`` and ``settings`` become the copy's own way of scoring.
        """
        from earwitness.system.scoring import Request, calibrate

        return calibrate(self, Request(data, trials, enroll, method, settings, channel, skip_unreadable))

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
    ) -> "System":
        """A copy of this system whose back ends suit another domain, such as your microphones or your language.

        ``data`` is speech of many people from it, and any labels are ignored. ``labelled`` has a few speakers' with
        their names. ``weight``, from 0 to 1, is how far to trust those speakers, and by default goes by their number.
        """
        from earwitness.system.adaptation import adapt

        with running_on(cluster, device):
            return adapt(self, data, labelled, weight, channel, skip_unreadable)

    def save(self, path: PathLike) -> None:
        from earwitness.system.storage import save

        save(self, path)

    @cached_property
    def fingerprint(self) -> str:
        """A digest that changes with anything that a score depends on."""
        from earwitness.system.storage import system_fingerprint

        return system_fingerprint(self)

    @property
    def size(self) -> int:
        """Of its embeddings, with the streams side by side."""
        return sum(stream.size for stream in self.streams.values())

    @property
    def checks_spoofs(self) -> bool:
        """Whether its likelihood ratios take a detector's in."""
        return self.detector is not None and self.recipe.spoofing.fusion != "none"

    def check_verifies(self) -> None:
        if not self.streams:
            raise ModelError(f"{self.origin}: only detects spoofs, since its recipe has no verifier")

    @property
    def embedders(self) -> list[Embedder]:
        self.check_verifies()
        if not (embedders := [stream.embedder for stream in self.streams.values() if stream.embedder]):
            raise ModelError(f"{self.origin}: was trained on embeddings, so it takes embeddings and not audio")
        return embedders

    def describe(self) -> str:
        """The sizes, the training data and the recipe, as valid TOML that can be trained from again."""
        facts = self.provenance
        speech = f", {facts.speech_seconds / 3600:.2f} h of speech" if facts.speech_seconds else ""
        lines = [
            f"Trained by earwitness {facts.version}",
            f"on {facts.recordings:,} recordings of {facts.speakers:,} speakers{speech}",
            f"Recordings skipped: {facts.skipped:,}",
            f"Model fingerprint: {self.fingerprint}",
            f"Extractor fingerprint: {facts.extractor or 'unknown'}",
            f"Calibrated on {facts.calibration}" if facts.calibration else "Not calibrated",
            f"Spoof detector: {self.recipe.spoofing.detector}, trained on {first_few(facts.attacks, 20)!r}"
            if self.detector
            else "No spoof detector",
            *(f"Adapted on {each}" for each in facts.adaptations),
        ]
        for name, stream in self.streams.items():
            steps = [f"embeddings of {stream.size} dimensions"]
            if stream.embedder and not stream.factors:
                steps = [f"an encoder of {stream.size} dimensions"]
            elif stream.embedder and stream.factors:
                front_end, ubm = stream.embedder.front_end, stream.factors.ubm
                kind = "i-vectors" if len(stream.factors.subspace.blocks) == 1 else "JFA factors"
                steps = [
                    f"{front_end.size} {front_end.kind} features at {front_end.sample_rate} Hz",
                    f"{len(ubm.weights)} {'full' if ubm.full else 'diagonal'} Gaussians",
                    f"{kind} of {stream.size} dimensions",
                ]
            size, rank = stream.backend.plda.loadings.shape
            lines.append(f"Stream {name}: {', '.join(steps)}, PLDA of rank {rank} in {size}")
            share = "" if stream.share is None else f", and {stream.share:.0%} of the score"
            lines.append(f"  with a cohort of {len(stream.backend.cohort.vectors)} speakers{share}")
        return "".join(f"# {line}\n" for line in lines) + "\n" + self.recipe.toml()
