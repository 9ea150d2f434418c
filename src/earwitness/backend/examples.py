"""What a back end trains on: embeddings of recordings, of takes, and of truncated copies of takes.

A take is some of one session's recordings joined, which makes long speech out of short files.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earwitness.runtime.arrays import Flags, Floats, Integers


@dataclass(frozen=True, eq=False)
class TrainingExamples:
    """Each field has a row an embedding.

    speakers                      the classes: a voice at another speed, or an attack on it, is one of its own
    people                        whose voice it is or imitates
    sessions, genders             a session's name is its own across classes, and a gender may be empty
    takes                         the number of the take that a row is or is a copy of; for a recording, the
                                  number of its original, which its versions through other channels share
    is_recording, is_joined         a truncated copy is neither
    is_augmented, is_spoof, narrow  through a simulated channel; not bona fide; narrow-band
    traces                        of the posterior covariance, or 0 where that is not known
    """

    vectors: Floats
    seconds: Floats
    speakers: NDArray[np.str_]
    people: NDArray[np.str_]
    sessions: NDArray[np.str_]
    genders: NDArray[np.str_]
    groups: Integers
    is_recording: Flags
    is_joined: Flags
    is_augmented: Flags
    is_spoof: Flags
    is_narrow_band: Flags
    traces: Floats

    @classmethod
    def of(
        cls,
        vectors: Floats,
        speakers: ArrayLike,
        seconds: Floats | None = None,
        sessions: ArrayLike | None = None,
        genders: ArrayLike | None = None,
    ) -> Self:
        """From bare embeddings. Each is a take unless it repeats another, and a session unless it names one."""
        count = len(vectors)
        firsts, takes = np.unique(vectors, axis=0, return_index=True, return_inverse=True)[1:]
        speakers, sessions, genders = (
            np.full(count, "") if x is None else np.asarray(x, str) for x in (speakers, sessions, genders)
        )
        return cls(
            vectors=vectors,
            seconds=np.ones(count) if seconds is None else seconds,
            speakers=speakers,
            people=speakers,
            sessions=np.where(sessions == "", takes.astype(str), speakers + "/" + sessions),
            genders=genders,
            groups=takes,
            is_recording=np.ones(count, bool),
            is_joined=np.isin(np.arange(count), firsts),
            is_augmented=np.zeros(count, bool),
            is_spoof=np.zeros(count, bool),
            is_narrow_band=np.zeros(count, bool),
            traces=np.zeros(count),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __getitem__(self, rows: Flags | Integers) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def is_crop(self) -> Flags:
        return ~(self.is_recording | self.is_joined)

    def crops_and_parents(self, most: int) -> tuple[Self, Self]:
        """Truncated copies, drawn at random if there are more than ``most``, and the take of each."""
        rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(self.is_crop))[:most])
        takes = np.flatnonzero(self.is_joined & ~self.is_augmented)
        takes = takes[np.argsort(self.groups[takes])]
        return self[rows], self[takes[np.searchsorted(self.groups[takes], self.groups[rows])]]

    def longest_joined(self, labels: NDArray[np.str_]) -> Self:
        """The longest take under each label, and an unaltered one if it has any."""
        takes = np.flatnonzero(self.is_joined)
        takes = takes[np.lexsort((-self.seconds[takes], self.is_augmented[takes]))]
        return self[takes[np.unique(labels[takes], return_index=True)[1]]]
