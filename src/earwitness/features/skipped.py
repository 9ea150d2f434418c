"""Count the recordings that training skips, and stop it if they are more than a small share of any corpus."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from earwitness.audio.source import Audio
from earwitness.data.corpus import Corpus
from earwitness.data.recording import Recording
from earwitness.features.segments import note_no_speech
from earwitness.features.shards import identity, note_unreadable
from earwitness.runtime.errors import AudioError

MOST_SKIPPED_SHARE = 0.1
_ALWAYS_ALLOWED = 2  # recordings, however small the corpus


class Skipped:
    """This class tallies the recordings that one training has tried to use. Its length is the number skipped.

    Args:
        corpora: The corpora that the recordings come from, each of which is held to the limit by itself.
        origin: What to call the recordings that are in none of them.
    """

    def __init__(self, corpora: Sequence[Corpus] = (), origin: str = "the corpus") -> None:
        self._origins = [*(corpus.origin for corpus in corpora), origin]
        self._corpus_of = {identity(r.audio): at for at, corpus in enumerate(corpora) for r in corpus}
        self._causes: dict[int, dict[object, str | None]] = defaultdict(dict)  # by corpus, and then by recording

    def __len__(self) -> int:
        return sum(cause is not None for causes in self._causes.values() for cause in causes.values())

    def add(self, outcomes: Iterable[tuple[Recording, str | None]]) -> None:
        """Record why each recording is skipped, or None if it is used. Augmentations are not counted.

        Raises:
            AudioError: If more than `MOST_SKIPPED_SHARE` of those tried from some corpus are now skipped.
        """
        for recording, cause in outcomes:
            if recording.audio.effect is None:
                causes = self._causes[self._corpus_of.get(place := identity(recording.audio), -1)]
                key = id(recording) if recording.audio.is_in_memory else place
                causes[key] = causes.get(key) or cause
        for at, causes in self._causes.items():
            skipped = [cause for cause in causes.values() if cause]
            if len(skipped) > max(_ALWAYS_ALLOWED, MOST_SKIPPED_SHARE * len(causes)):
                raise AudioError(
                    f"{self._origins[at]}: {len(skipped):,} of {len(causes):,} recordings cannot be read or have no "
                    f"speech, and training skips at most {MOST_SKIPPED_SHARE:.0%} ({skipped[0]}); "
                    "mend or remove those that `earwitness check` lists"
                )


def no_speech(audio: Audio) -> str:
    """Return the cause for skipping a recording that has no speech."""
    return f"{audio}: has no speech"


def without_skipped[Result](
    recordings: Sequence[Recording], results: Sequence[Result | str], skipped: Skipped | None
) -> list[tuple[Recording, Result]]:
    """Pair each recording with its result. Those that have a cause in its place are named, counted and left out."""
    outcomes = list(zip(recordings, results, strict=True))
    causes = [(recording, result if isinstance(result, str) else None) for recording, result in outcomes]
    note_unreadable([cause for r, cause in causes if cause and cause != no_speech(r.audio)], len(causes))
    note_no_speech([r for r, cause in causes if cause == no_speech(r.audio)], "skipped")
    if skipped is not None:
        skipped.add(causes)
    return [(recording, result) for recording, result in outcomes if not isinstance(result, str)]
