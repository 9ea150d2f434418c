"""Define the systems that the duration and noise studies compare, and the tables that show them."""

from typing import Literal, NamedTuple

from earwitness.backend.back_end import Method, ScoringSettings
from earwitness.backend.uncertainty import Propagation

type Source = Literal["oracle", "posterior", "duration"]

_NAMES: dict[Method, str] = {
    "cosine": "Cosine",
    "plda-average": "PLDA",
    "ud-average": "PLDA+UD",
    "ud": "Two-sided UD",
    "rs": "RS",
    "rs-ud": "RS+UD",
    "rs-mi": "RS+MI",
    "rs-sd": "RS+SD",
}


class StudiedSystem(NamedTuple):
    """This class describes one system in a study: a scoring method, with the source and propagation of uncertainty."""

    method: Method
    source: Source | None = None
    propagation: Propagation = "ln"

    @property
    def name(self) -> str:
        """Return the column heading: the scorer and, on a second line, where its uncertainty comes from."""
        return _NAMES[self.method] + (f"\n{self.source} {self.propagation.upper()}" if self.source else "")

    @property
    def settings(self) -> ScoringSettings:
        uncertainty: Literal["posterior", "duration"] = "posterior" if self.source == "posterior" else "duration"
        return ScoringSettings(method=self.method, uncertainty=uncertainty, propagation=self.propagation)

    @property
    def reference(self) -> StudiedSystem:
        """Return the system to compare this one with: RS for RS with uncertainty, and PLDA for every other."""
        return StudiedSystem("rs" if self.method.startswith("rs-") else "plda-average")


_SOURCES: tuple[Source, ...] = ("oracle", "posterior", "duration")
_PROPAGATIONS: tuple[Propagation, ...] = ("ln", "pln")

# In the two tables that the paper lacks, a scorer uses the propagation that the paper found best for it.
TABLES = {
    "the paper's systems": [
        StudiedSystem("cosine"),
        StudiedSystem("plda-average"),
        *(StudiedSystem("ud-average", "oracle", propagation) for propagation in _PROPAGATIONS),
        StudiedSystem("rs"),
        *(StudiedSystem("rs-ud", "oracle", propagation) for propagation in _PROPAGATIONS),
        *(StudiedSystem("rs-mi", "oracle", propagation) for propagation in _PROPAGATIONS),
    ],
    "PLDA without the oracle": [
        StudiedSystem("plda-average"),
        *(StudiedSystem("ud-average", source) for source in _SOURCES),
        *(StudiedSystem("ud", source) for source in _SOURCES[1:]),
    ],
    "relative scoring without the oracle": [
        StudiedSystem("rs"),
        *(StudiedSystem("rs-ud", source) for source in _SOURCES),
        *(StudiedSystem("rs-mi", source, "pln") for source in _SOURCES),
        *(StudiedSystem("rs-sd", source, "pln") for source in _SOURCES),
    ],
}
STUDIED_SYSTEMS = list(dict.fromkeys(contender for table in TABLES.values() for contender in table))
