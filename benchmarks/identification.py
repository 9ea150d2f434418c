"""Identify speakers in a large store, at the default threshold.

    python benchmarks/identification.py CORPUS.tsv [MODEL] [--enrolled 1000] [--strangers 300]

Speakers with two recordings or more are drawn at random. Each gives one to test, and those who are enrolled give up to
two more to enrol with.
The corpus's labels are trusted, so the enrolment's checks are turned off.
"""

import argparse
import logging
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import earwitness as ew


def main(corpus: Path, model: Path | None, enrolled: int, strangers: int) -> None:
    system, by_speaker = ew.load(model), defaultdict(list)
    for recording in ew.read_corpus(corpus):
        by_speaker[recording.speaker].append(recording)
    able = [recordings for recordings in by_speaker.values() if len(recordings) >= 2]
    drawn = [able[at] for at in np.random.default_rng(0).permutation(len(able))[: enrolled + strangers]]
    known = system.embed([recording for recordings in drawn[:enrolled] for recording in recordings[1:3]])
    tests = system.embed([recordings[0] for recordings in drawn])

    with tempfile.TemporaryDirectory() as folder:
        store, verdicts, seconds = ew.Voiceprints(Path(folder, "store"), system), [], []
        names = {speaker.name for speaker in store.enroll_all(known, force=True, skip_refused=True)}
        for row in range(len(tests)):
            start = time.perf_counter()
            verdicts.append(store.identify(tests.take(np.array([row]))))
            seconds.append(time.perf_counter() - start)
    is_enrolled = np.isin(tests.speakers, list(names))
    is_accepted, is_right = np.array(list(map(bool, verdicts))), tests.speakers == [v.name for v in verdicts]
    ranks_first = tests.speakers == [v.candidates[0].name if v.candidates else "" for v in verdicts]
    print(f"{len(names):,} enrolled, a median of {np.median(tests.seconds):.1f} s of speech in a test")
    print(f"Threshold {verdicts[0].threshold:.2f}, greatest ratio {max(verdict.llr for verdict in verdicts):.2f}")
    print(f"Enrolled: {ranks_first[is_enrolled].mean():.1%} ranked first, {is_right[is_enrolled].mean():.1%} accepted,")
    print(f"  {(is_accepted & ~is_right)[is_enrolled].mean():.1%} accepted as someone else")
    print(f"Strangers: {is_accepted[~is_enrolled].sum()} of {(~is_enrolled).sum()} accepted")
    print(f"A call took {np.median(seconds) * 1000:.0f} ms, and the slowest {max(seconds):.1f} s")


if __name__ == "__main__":
    logging.getLogger("earwitness").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("--enrolled", type=int, default=1000)
    parser.add_argument("--strangers", type=int, default=300)
    main(**vars(parser.parse_args()))
