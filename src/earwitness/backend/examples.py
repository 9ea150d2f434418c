"""Define what a back end trains on: embeddings of recordings, of joined segments, and of crops of those.

A joined segment is some of one session's recordings put end to end, which makes long speech out of short files.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from earwitness.runtime.arrays import Flags, Floats, Integers


@dataclass(frozen=True, eq=False)
class TrainingExamples:
    """This table holds a back end's training embeddings and their labels. Each field has one row an embedding.

    Attributes:
        vectors: The embeddings (N, R).
        seconds: The duration of speech.
        speakers: The class. A speaker at another speed, or an attack on a speaker, is a separate class.
        people: The person who speaks, or who is imitated.
        sessions: The session, under a name that no other class uses.
        genders: The gender, which may be empty.
        groups: The number of the joined segment that the row is, or is a crop of. For a recording, it is the number
            of the original recording, which its augmentations share.
        is_recording: Whether the row is a recording.
        is_joined: Whether the row is a joined segment. A crop is neither this nor a recording.
        is_augmented: Whether the speech went through a simulated channel.
        is_spoof: Whether the speech is not bona fide.
        log_likelihoods: The mean log-likelihood of a frame under the UBM, or 0 where that is not known.
        traces: The trace of the posterior covariance, or 0 where that is not known.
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
    log_likelihoods: Floats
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
        """Make examples from stored embeddings.

        Each embedding counts as a joined segment unless it repeats another, and as a separate session unless it names
        one.
        """
        count = len(vectors)
        firsts, groups = np.unique(vectors, axis=0, return_index=True, return_inverse=True)[1:]
        speakers, sessions, genders = (
            np.full(count, "") if x is None else np.asarray(x, str) for x in (speakers, sessions, genders)
        )
        return cls(
            vectors=vectors,
            seconds=np.ones(count) if seconds is None else seconds,
            speakers=speakers,
            people=speakers,
            sessions=np.where(sessions == "", groups.astype(str), speakers + "/" + sessions),
            genders=genders,
            groups=groups,
            is_recording=np.ones(count, bool),
            is_joined=np.isin(np.arange(count), firsts),
            is_augmented=np.zeros(count, bool),
            is_spoof=np.zeros(count, bool),
            log_likelihoods=np.zeros(count),
            traces=np.zeros(count),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenate several tables of examples."""
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __getitem__(self, rows: Flags | Integers) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def is_crop(self) -> Flags:
        """Flag the rows that are crops of a joined segment."""
        return ~(self.is_recording | self.is_joined)

    def crops_and_parents(self, most: int) -> tuple[Integers, Integers]:
        """Return the rows of the crops, and the row of the joined segment that each was cut from.

        If there are more than `most` crops, that many are drawn at random.
        """
        crops = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(self.is_crop))[:most])
        segments = np.flatnonzero(self.is_joined & ~self.is_augmented)
        segments = segments[np.argsort(self.groups[segments])]
        return crops, segments[np.searchsorted(self.groups[segments], self.groups[crops])]

    def longest_joined(self, labels: NDArray[np.str_]) -> Self:
        """Select the longest joined segment under each label, preferring those that are not augmented."""
        segments = np.flatnonzero(self.is_joined)
        segments = segments[np.lexsort((-self.seconds[segments], self.is_augmented[segments]))]
        return self[segments[np.unique(labels[segments], return_index=True)[1]]]
