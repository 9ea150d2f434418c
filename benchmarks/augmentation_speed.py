"""Measure how fast training's random conditions degrade speech, in seconds of audio for each second of CPU time.

    python benchmarks/augmentation_speed.py DATA [--sounds-from SOUNDS] [--conditions N]

The speech is decoded beforehand. The time includes drawing each condition and decoding its sounds on first use.
"""

import argparse
import time
from collections import Counter

import numpy as np

import earwitness as ew
from earwitness.augmentation.conditions import KINDS, Condition
from earwitness.augmentation.library import SoundLibrary

RATE = 16_000


def speed(clips: list[np.ndarray], library: SoundLibrary, kinds: tuple[str, ...], count: int) -> tuple[float, Counter]:
    """Return the times real time of `count` conditions, and how many of them had each kind."""
    rng, seconds, drawn, start = np.random.default_rng(0), 0.0, Counter(), time.process_time()
    for number in range(count):
        condition = Condition.draw(rng, library, kinds)
        seconds += len(condition(clips[number % len(clips)], RATE, rng)) / RATE
        drawn.update(condition.kinds)
    return seconds / (time.process_time() - start), drawn


def main(data: str, sounds_from: str, conditions: int) -> None:
    recordings = ew.read_corpus(data)
    library = SoundLibrary.of(sounds_from, recordings)
    clips = [recording.audio.head(RATE, 30) for recording in recordings[:: 1 + len(recordings) // 100]]
    overall, drawn = speed(clips, library, KINDS, conditions)
    print(f"All conditions, on clips of {np.mean(list(map(len, clips))) / RATE:.1f} s: {overall:.0f} times real time")
    print("\n| Kind | Share of conditions | Times real time, alone |\n|---|---|---|")
    for kind in KINDS:
        print(f"| {kind} | {drawn[kind] / conditions:.1%} | {speed(clips, library, (kind,), 30)[0]:.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--sounds-from", default="")
    parser.add_argument("--conditions", type=int, default=2000)
    main(**vars(parser.parse_args()))
