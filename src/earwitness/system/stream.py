"""A stream: one path from audio to scores."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from earwitness.backend.back_end import Backend
from earwitness.extractors.encoder import Encoder
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.features.front_end import FrontEnd
from earwitness.runtime.arrays import Fitted


class Embedder(NamedTuple):
    """The half of a stream that hears audio. For an encoder, the front end only finds the speech."""

    front_end: FrontEnd
    extractor: IvectorExtractor | Encoder


@dataclass(frozen=True, eq=False)
class Stream:
    """``embedder`` is None in a model that was trained on stored embeddings.

    ``share`` is the weight of its score among its group's, unless they all weigh the same.
    """

    embedder: Embedder | None
    backend: Backend
    share: float | None = None

    @property
    def size(self) -> int:
        return len(self.backend.projection.centre)

    @property
    def factors(self) -> IvectorExtractor | None:
        """Its extractor, if that is one of i-vectors or of JFA's factors."""
        return (
            self.embedder.extractor if self.embedder and isinstance(self.embedder.extractor, IvectorExtractor) else None
        )

    @property
    def components(self) -> int:
        return len(self.factors.ubm.weights) if self.factors else 0


def fingerprint(*settings: object, models: Iterable[Fitted] = ()) -> str:
    """A digest that changes with any of the settings, or any number in the models."""
    digest = hashlib.sha256(repr(settings).encode())
    for model in models:
        for array in model.arrays().values():
            digest.update(array.data)
    return digest.hexdigest()[:32]


def stream_name(group: str, name: str) -> str:
    """A group is ``main``, or a gender. Its first stream has its name, and the others are ``group.name``."""
    return group if name == "main" else f"{group}.{name}"


def group_name(stream: str) -> str:
    return stream.partition(".")[0]


def recipe_name(stream: str) -> str:
    return stream.partition(".")[2] or "main"
