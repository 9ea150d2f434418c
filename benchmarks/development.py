"""Compare settings on speakers set aside from a training manifest, so that evaluation data stay unseen.

    python benchmarks/development.py TRAIN.tsv WORK [--recipe NAME] [--set KEY=VALUE ...]

Speakers with two sessions or more are dealt into two folds. Each fold is held out in turn, and a model is
trained on everyone else. A held-out session's files are joined: its first minute enrols a model, and windows
of 2, 5 and 10 s are the tests. Targets cross sessions, and non-targets share a gender. The last test is the
5 s windows through random channels. The figures are means over the folds.
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soundfile

import earwitness as ew
from earwitness.augmentation.corpus import Augmentation

RATE = 16_000
LENGTHS = (2, 5, 10)
FOLDS, ENROLMENT_SECONDS, WINDOWS_A_SESSION = 2, 60, 16


@dataclass
class Fold:
    training: list[ew.Recording]
    enrolment: list[ew.Recording]
    tests: dict[int, list[ew.Recording]]  # the same windows, by length
    trials: list[tuple[str, str, str]]


def make_folds(manifest: Path, work: Path) -> list[Fold]:
    corpus = ew.read_corpus(manifest)
    sessions = defaultdict(lambda: defaultdict(list))
    for recording in corpus:
        sessions[recording.gender, recording.speaker][recording.session].append(recording)
    eligible = [key for key in sorted(sessions) if len(sessions[key]) > 1]
    work.mkdir(parents=True, exist_ok=True)

    folds = []
    for held_out in (eligible[at::FOLDS] for at in range(FOLDS)):
        enrolment, tests = [], {length: [] for length in LENGTHS}
        for gender, speaker in held_out:
            for session, files in sessions[gender, speaker].items():
                name, labels = f"{speaker}-{session}", (speaker, session, gender)
                path = work / f"{name}.wav"
                if not path.exists():
                    soundfile.write(path, np.concatenate([file.audio.read(RATE) for file in files]), RATE)
                seconds = soundfile.info(path).duration
                if seconds >= ENROLMENT_SECONDS:
                    enrolment.append(ew.Recording(name, ew.Audio(path, 0, ENROLMENT_SECONDS), *labels))
                for start in np.arange(0.3, seconds - max(LENGTHS), max(LENGTHS))[:WINDOWS_A_SESSION]:
                    for length in LENGTHS:
                        window = ew.Audio(path, float(start), float(start) + length)
                        tests[length].append(ew.Recording(f"{name}-{start:.0f}", window, *labels))
        trials = [
            (model.id, test.id, "target" if model.speaker == test.speaker else "nontarget")
            for model in enrolment
            for test in tests[LENGTHS[0]]
            if model.gender == test.gender and (model.speaker, model.session) != (test.speaker, test.session)
        ]
        training = [recording for recording in corpus if (recording.gender, recording.speaker) not in held_out]
        folds.append(Fold(training, enrolment, tests, trials))
    return folds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    recipe = ew.load_recipe(arguments.recipe, dict(text.split("=") for text in arguments.set))

    figures = defaultdict(list)
    for fold in make_folds(arguments.manifest, arguments.work):
        system = ew.train(fold.training, recipe=recipe)
        altered = [
            replace(test, audio=replace(test.audio, effect=Augmentation((at,), 5, "any")))
            for at, test in enumerate(fold.tests[5])
        ]
        for length, tests in (fold.tests | {"other channel, 5": altered}).items():
            evaluation = ew.evaluate(system.score(fold.enrolment + tests, fold.trials))
            figures[length].append((evaluation.eer, evaluation.min_dcf, evaluation.cllr, evaluation.min_cllr))
    for length, rows in figures.items():
        print("{:>2} s  EER {:.2%}  minDCF {:.3f}  Cllr {:.3f}  minCllr {:.3f}".format(length, *np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
