"""The kinds of countermeasure that a recipe or a model file can name."""

from earwitness.spoofing.base import Countermeasure
from earwitness.spoofing.embedding_svm import EmbeddingSvm
from earwitness.spoofing.excitation import ExcitationCountermeasure
from earwitness.spoofing.gmm_pair import GmmPair
from earwitness.spoofing.network.countermeasure import NetworkCountermeasure

_BUILT_IN: list[type[Countermeasure]] = [GmmPair, EmbeddingSvm, ExcitationCountermeasure, NetworkCountermeasure]
COUNTERMEASURES = {kind.kind: kind for kind in _BUILT_IN}


def register_countermeasure(kind: type[Countermeasure]) -> None:
    """Let recipes select a new kind of countermeasure by its `kind`, and let models that hold one be loaded."""
    COUNTERMEASURES[kind.kind] = kind
