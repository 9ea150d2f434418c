"""The protocol that every kind of extractor follows, and the data that it is trained on."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from earwitness.extractors.crops import JoinedSegment
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.settings import ExtractorRecipe
from earwitness.features.frames import Frames
from earwitness.features.front_end import FrontEnd
from earwitness.features.segments import Segment
from earwitness.features.shards import FeatureShard
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.cache import Cache
from earwitness.runtime.device_thread import on_device_thread
from earwitness.runtime.devices import CPU, batch_size, current_device, to_host
from earwitness.runtime.errors import RecipeError
from earwitness.runtime.files import PathLike
from earwitness.runtime.parts import NamedArrays, fingerprint
from earwitness.runtime.progress import Advance, log, stage
from earwitness.runtime.threads import even_slices
from earwitness.runtime.workers import workers

type Encode = Callable[..., Any]  # from samples, or from samples and their rate, to a vector
type EncoderLike = Encode | PathLike


class EmbeddingBatch(NamedTuple):
    """The embeddings of N segments.

    Attributes:
        vectors: The embeddings (N, R).
        uncertainty: Numbers (N, U), none below zero, from which `Extractor.covariances` makes each embedding's
            posterior covariance. For i-vectors they are the UBM's frame counts. U is 0 if there is no posterior.
        log_likelihoods: The mean log-likelihood (N,) of a frame under the extractor's UBM, or 0 if it has none.
    """

    vectors: Floats
    uncertainty: Floats
    log_likelihoods: Floats

    @classmethod
    def of(cls, vectors: Floats, uncertainty: Floats | None = None) -> EmbeddingBatch:
        """Make the batch of an extractor that has no UBM."""
        return cls(vectors, vectors[:, :0] if uncertainty is None else uncertainty, np.zeros(len(vectors), np.float32))

    @classmethod
    def joined(cls, batches: Sequence[EmbeddingBatch]) -> EmbeddingBatch:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


class TrainedExtractor(NamedTuple):
    """An extractor, the `EmbeddingBatch` of the examples, and the `traces` (N,) of their posterior covariances."""

    extractor: Extractor
    vectors: Floats
    uncertainty: Floats
    log_likelihoods: Floats
    traces: Floats


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """A subsystem's cached features.

    Attributes:
        shards: The features.
        joined: Each shard's joined segments, with their crops.
        used: Which recordings of each shard the extractor may learn from. It embeds the others too.
        cache: Where to keep statistics and checkpoints.
        keeps_uncertainty: Whether scoring will need the examples' `uncertainty`, which may be large.
    """

    shards: Sequence[FeatureShard]
    joined: Sequence[list[JoinedSegment]]
    used: Sequence[Flags]
    cache: Cache
    keeps_uncertainty: bool

    def embedded_by(self, extractor: Extractor, settings: object) -> TrainedExtractor:
        """Embed every example. This may take days, so each shard has a checkpoint, which `settings` help to name."""
        model = fingerprint(extractor.kind, settings, arrays=extractor.arrays().values())
        work = list(zip(self.shards, self.joined, strict=True))
        checkpoints = [self.cache.checkpoint(fingerprint(shard.key, joined, model)) for shard, joined in work]
        parts = [checkpoint.load() for checkpoint in checkpoints]
        if len(missing := [at for at, part in enumerate(parts) if not part]) < len(parts):
            log.info(f"Resuming the {extractor.kind} after {len(parts) - len(missing):,} of {len(parts):,} shards")
        shards, joined = [self.shards[at] for at in missing], [self.joined[at] for at in missing]
        with stage("Embedding recordings and crops", sum(len(shard.usable) for shard in shards)) as advance:
            batches = workers().map(extractor.embed_examples, shards, joined, advance=advance)
            for at, batch in zip(missing, batches, strict=True):
                parts[at] = batch._asdict()
                checkpoints[at].save(**parts[at])
        vectors, uncertainty, log_likelihoods = EmbeddingBatch.joined([EmbeddingBatch(**part) for part in parts])
        traces = np.zeros(len(vectors))
        for rows in even_slices(len(vectors), 64) if extractor.uncertainty_size else ():
            traces[rows] = np.linalg.trace(covariances_on_host(extractor, uncertainty[rows]))
        return TrainedExtractor(extractor, vectors, uncertainty, log_likelihoods, traces)


class Extractor(Protocol):
    """Turn segments into embeddings with explicit uncertainty.

    A new kind subclasses this, writes the abstract methods and `train`, and is passed to `register_extractor`. A
    recipe then selects it with `extractor.kind`. It must be immutable, and picklable so that a cluster can run it.

    Attributes:
        kind: The name under which it is registered and stored.
        needs_samples: Whether `embed` reads `Segment.audio`, which is then kept in memory. Such a kind also writes
            its own `embed_examples`.
        takes_audio: Whether it can embed at all. The stand-in for another toolkit's extractor cannot.
        front_end: The front end whose frames it reads from each segment.
    """

    kind: ClassVar[str]
    needs_samples: ClassVar[bool] = False
    takes_audio: ClassVar[bool] = True
    front_end: FrontEnd

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of dimensions of an embedding, R."""

    @property
    def uncertainty_size(self) -> int:
        """The number of columns of `EmbeddingBatch.uncertainty`, U."""
        return 0

    @property
    def background_model(self) -> Gmm | None:
        """Its universal background model, if it has one. GMM-UBM scoring needs that."""
        return None

    @classmethod
    def train(cls, data: TrainingSet, recipe: ExtractorRecipe) -> TrainedExtractor:
        """Fit an extractor to the used recordings, and embed all examples, as `data.embedded_by` does."""
        raise RecipeError(f"an extractor of the kind {cls.kind} is given to training, and cannot be trained")

    @classmethod
    @abstractmethod
    def restore(cls, arrays: NamedArrays, recipe: ExtractorRecipe, given: EncoderLike | None, model: Path) -> Self:
        """Rebuild it from its `arrays`. `given` is what the caller passed to `load`, and `model` is the file."""

    @abstractmethod
    def arrays(self) -> NamedArrays:
        """Return all that the model file must hold of it, under names of the form `part/field`."""

    def describe(self) -> str:
        """Give its kind and sizes in a few words."""
        return f"{self.kind} embeddings of {self.size} dimensions"

    def prepare(self) -> None:
        """Compute whatever it caches, before several threads call `embed`."""
        return

    @abstractmethod
    def embed(self, segments: Sequence[Segment]) -> EmbeddingBatch:
        """Embed one or more segments, all of which have speech."""

    def covariances(self, uncertainty: Floats) -> Floats:
        """Return the posterior covariances (N, R, R). Unless a kind says otherwise, `uncertainty` is their diagonal."""
        return uncertainty[:, None] * np.eye(self.size, dtype=uncertainty.dtype)

    def embed_examples(self, shard: FeatureShard, joined: Sequence[JoinedSegment], advance: Advance) -> EmbeddingBatch:
        """Embed a shard's recordings, and then each joined segment followed by its crops."""
        batches = [self.embed([segment]) for segment in shard.segments(range(len(shard.usable)))]
        for rows, crops in joined:
            parts = list(shard.segments(rows))
            whole = replace(parts[0], frames={self.front_end: Frames.joined([part.speech for part in parts])})
            batches.append(self.embed([whole, *(whole.between(*whole.speech.span_of(crop)) for crop in crops)]))
        advance(len(shard.usable))
        return EmbeddingBatch.joined(batches)


@on_device_thread
def covariances_on_host(extractor: Extractor, uncertainty: Floats) -> Floats:
    """Return `extractor.covariances` (N, R, R) as a NumPy array, computed in batches that suit the device."""
    if current_device() == CPU:
        return extractor.covariances(uncertainty)
    batches = even_slices(len(uncertainty), batch_size(8 * extractor.size**2))
    return np.concatenate([to_host(extractor.covariances(uncertainty[rows])) for rows in batches])
