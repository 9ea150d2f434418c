"""Choosing the few hours of a large corpus that teach the back end of a pretrained encoder the most.

An encoder's time goes with the seconds of audio, and a back end gains from more speakers and more sessions far sooner
than from more speech of one session. So every chosen speaker gives a little, and those with several sessions give most,
since only their target trials show how a voice changes from one day to the next.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise, zip_longest

import numpy as np

from earwitness.data.corpus import describe_source
from earwitness.data.recording import Recording
from earwitness.runtime.errors import AudioError
from earwitness.runtime.progress import log
from earwitness.runtime.threads import map_shards
from earwitness.training.corpus import check_labels, training_part

_MOST_SPEAKERS, _MOST_WITH_SESSIONS, _MOST_SESSIONS = 480, 48, 3
_SESSION_SECONDS, _ONLY_SESSION_SECONDS = 30, 20
_SHORTEST_SECONDS = 2  # of a span that is cut short, since a recording may open with silence
_RATE = 8000  # at which lengths are measured
_UNLABELLED = "1"

Sessions = dict[str, list[Recording]]


def select_speech(corpora: Sequence[Sequence[Recording]], seed: int = 0) -> list[list[Recording]]:
    """Return about three hours of the corpora's bona fide speech at most, as spans of their recordings.

    The corpora take turns to give a speaker, and one that gives none is left out. A speaker's recordings that name no
    session count as one session, so that they are never taken for evidence of how the voice varies between sessions.
    """
    rng, speakers, corpus_of = np.random.default_rng(seed), defaultdict[str, Sessions](dict), dict[str, int]()
    for number, corpus in enumerate(corpora):
        recordings = [recording for recording in training_part(corpus) if recording.attack is None]
        if any(recording.speaker is None for recording in recordings):
            check_labels(recordings, describe_source(corpus))
        for recording in recordings:
            name, session = str(recording.speaker), recording.session or _UNLABELLED
            if corpus_of.setdefault(name, number) == number:
                speakers[name].setdefault(session, []).append(replace(recording, session=session))

    names = [str(name) for name in rng.permutation(sorted(speakers))]
    names.sort(key=lambda name: (len(speakers[name]) < 2, sum(map(len, speakers[name].values())) < 2))
    in_turn = zip_longest(*([name for name in names if corpus_of[name] == at] for at in range(len(corpora))))
    chosen = list(islice(filter(None, chain.from_iterable(in_turn)), _MOST_SPEAKERS))
    with_sessions = [name for name in chosen if len(speakers[name]) > 1][:_MOST_WITH_SESSIONS]

    def speech_of(name: str) -> list[Recording]:
        count, seconds = (_MOST_SESSIONS, _SESSION_SECONDS) if name in with_sessions else (1, _ONLY_SESSION_SECONDS)
        sessions = sorted(speakers[name].values(), key=len, reverse=True)[:count]
        return [span for session in sessions for span in _opening_spans(session, seconds)]

    selected = defaultdict[int, list[Recording]](list)
    for name, spans in zip(chosen, map_shards(speech_of, chosen), strict=True):
        selected[corpus_of[name]] += spans
    log.info(f"Chose {sum(map(len, selected.values())):,} spans, from {len(chosen):,} of {len(speakers):,} speakers")
    return [selected[number] for number in sorted(selected)]


def _opening_spans(session: Sequence[Recording], seconds: float) -> Iterator[Recording]:
    """Yield the first `seconds` of a session in spans of at most half of that, so that one long file gives two.

    A recording that cannot be read is passed on whole, for training to name and count.
    """
    longest = seconds / 2
    for recording in session:
        if seconds < _SHORTEST_SECONDS:
            return
        try:
            length = len(recording.audio.head(_RATE, seconds)) / _RATE
        except AudioError:
            yield recording
            continue
        edges = (recording.audio.start or 0) + np.linspace(0, length, 2 + (length > longest))
        for number, (start, end) in enumerate(pairwise(edges.tolist()) if length else (), 1):
            yield replace(
                recording, id=f"{recording.id} ({number})", audio=replace(recording.audio, start=start, end=end)
            )
        seconds -= length
