"""The whole pipeline on simulated voices, leaving files that show every format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from earwitness.audio.source import Audio
from earwitness.augmentation.attacks import vocoded
from earwitness.augmentation.voices import RATE, simulate
from earwitness.data.recording import Recording
from earwitness.evaluation.report import write_report
from earwitness.evaluation.summary import Evaluation, evaluate
from earwitness.inference.verdicts import Verdict
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import EarwitnessError
from earwitness.runtime.files import PathLike, atomic_write
from earwitness.runtime.progress import stage
from earwitness.system.system import System
from earwitness.system.training import train

NOTICE = "These voices are simulated: the figures show that earwitness works, not its accuracy on speech."
SETTINGS = {"ubm.components": 64, "extractor.rank": 60, "spoofing.detector": "excitation", "augmentation.vocoded": 4}
_MARK = "SIMULATED.txt"


@dataclass(frozen=True)
class Demo:
    folder: Path
    evaluations: dict[str, Evaluation]
    verdicts: dict[str, Verdict]

    def __str__(self) -> str:
        lines = [f"{name:<12}{each.eer:>8.2%}{each.min_dcf:>9.3f}" for name, each in self.evaluations.items()]
        ending = f"The report is {self.folder / 'report.html'}, beside the audio, lists, model and scores."
        verdicts = [f"{name}\n  {verdict}\n" for name, verdict in self.verdicts.items()]
        return "\n".join([NOTICE, "", f"{'':<12}{'EER':>8}{'minDCF':>9}", *lines, "", *verdicts, ending])


def run_demo(folder: PathLike = "earwitness-demo") -> Demo:
    """Train on 80 simulated voices, and test on 30 others at three lengths and under attack."""
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARK).exists():
        raise EarwitnessError(f"{folder}: holds files that the demo did not make; choose a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    _write_lines(folder / _MARK, [NOTICE])

    with stage("Simulating voices", 2) as advance:
        write_audio(folder / "train", simulate(80, seed=1))
        advance(1)
        write_audio(folder / "eval", testing := simulate(30, sessions=4, seed=2))
    enrolled = [each for each in testing if each.session == "session0"]
    tests = [each for each in testing if each.session != "session0"]
    genders = {each.speaker: each.gender for each in enrolled}
    enroll = _write_lines(
        folder / "enroll.txt",
        (" ".join([str(name), *(each.id for each in enrolled if each.speaker == name)]) for name in genders),
    )
    trials = _write_lines(
        folder / "trials.txt",
        (
            f"{name} {test.id} {'target' if test.speaker == name else 'nontarget'}"
            for name in genders
            for test in tests
            if test.gender == genders[name]
        ),
    )

    system = train(folder / "train", recipe="baseline", settings=SETTINGS)
    system.save(folder / "model.safetensors")
    evaluations = {}
    for seconds in (1, 2, 4):
        rows = [
            f"{each.id}\teval/{each.id}\t" + ("\t" if each.session == "session0" else f"0\t{seconds}")
            for each in testing
        ]
        manifest = _write_lines(folder / f"{seconds}s.tsv", ["id\tpath\tstart\tend", *rows])
        scores = system.score(manifest, trials, enroll)
        scores.save(folder / f"{seconds}s.scores")
        evaluations[f"{seconds} s tests"] = evaluate(scores)
    under_attack, verdicts = _attack(system, folder, testing)
    write_report(folder / "report.html", evaluations | {"4 s, with spoofs": under_attack}, NOTICE)
    return Demo(folder, evaluations, verdicts)


def _attack(system: System, folder: Path, testing: list[Recording]) -> tuple[Evaluation, dict[str, Verdict]]:
    """Aim a vocoded copy of one test recording at each voice. Then give three verdicts on longer speech."""
    rng, originals = np.random.default_rng(3), [each for each in testing if each.id.endswith("session1/0.wav")]
    spoofs = [
        replace(each, id=f"{each.speaker}.wav", audio=Audio((vocoded(each.audio.read(RATE), RATE, rng), RATE)))
        for each in originals
    ]
    write_audio(folder / "spoofs", spoofs)
    rows = [f"{each.id}\teval/{each.id}\tbonafide" for each in testing]
    rows += [f"spoof-{each.speaker}\tspoofs/{each.id}\tvocoder" for each in spoofs]
    manifest = _write_lines(folder / "spoof.tsv", ["id\tpath\tattack", *rows])
    lines = [f"{line} bonafide" for line in (folder / "trials.txt").read_text().splitlines()]
    lines += [f"{each.speaker} spoof-{each.speaker} spoof vocoder" for each in spoofs]
    scores = system.score(manifest, _write_lines(folder / "spoof-trials.txt", lines), folder / "enroll.txt")

    def joined(recordings: Sequence[Recording]) -> Floats:
        return np.concatenate([each.audio.read(RATE) for each in recordings])

    known, same, other = joined(testing[:4]), joined(testing[4:8]), joined(testing[16:20])
    questioned = {"The same voice": same, "Another voice": other, "A vocoded copy": vocoded(same, RATE, rng)}
    return evaluate(scores), {name: system.compare((known, RATE), (each, RATE)) for name, each in questioned.items()}


def write_audio(root: Path, recordings: Sequence[Recording]) -> None:
    """Write simulated recordings as ``speaker/session/file.wav``."""
    import soundfile

    for recording in recordings:
        (root / recording.id).parent.mkdir(parents=True, exist_ok=True)
        (root / recording.id).unlink(missing_ok=True)
        with atomic_write(root / recording.id) as file:
            soundfile.write(file, recording.audio.read(RATE), RATE, "PCM_16", format="WAV")


def _write_lines(path: Path, lines: Iterable[str]) -> Path:
    with atomic_write(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines)
    return path
