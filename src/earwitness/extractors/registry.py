"""The kinds of extractor that a recipe or a model file can name."""

from earwitness.extractors.base import Extractor
from earwitness.extractors.encoder import Encoder
from earwitness.extractors.external import ExternalExtractor
from earwitness.extractors.ivector import IvectorExtractor

_BUILT_IN: list[type[Extractor]] = [IvectorExtractor, Encoder, ExternalExtractor]
EXTRACTORS = {kind.kind: kind for kind in _BUILT_IN}


def register_extractor(kind: type[Extractor]) -> None:
    """Let recipes select a new kind of extractor by its `kind`, and let models that hold one be loaded."""
    EXTRACTORS[kind.kind] = kind
