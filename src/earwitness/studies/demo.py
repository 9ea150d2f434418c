"""Run the whole pipeline on simulated voices, and leave files that show every format."""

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
    """This class holds the results of `run_demo`. Printing it gives a summary.

    Attributes:
        folder: The folder that has the demo's files.
        evaluations: The evaluation at each test duration.
        verdicts: Example verdicts on the same voice, another voice and a spoof.
    """

    folder: Path
    evaluations: dict[str, Evaluation]
    verdicts: dict[str, Verdict]

    def __str__(self) -> str:
        lines = [f"{name:<12}{result.eer:>8.2%}{result.min_dcf:>9.3f}" for name, result in self.evaluations.items()]
        ending = f"The report is {self.folder / 'report.html'}, beside the audio, lists, model and scores."
        verdicts = [f"{name}\n  {verdict}\n" for name, verdict in self.verdicts.items()]
        return "\n".join([NOTICE, "", f"{'':<12}{'EER':>8}{'minDCF':>9}", *lines, "", *verdicts, ending])


def run_demo(folder: PathLike = "earwitness-demo") -> Demo:
    """Train on 80 simulated voices, and test on 30 others at three durations and under attack.

    Nothing is downloaded. The results show that the pipeline works, not how accurate it is on real speech.

    Args:
        folder: Where to write the audio, lists, model, scores and report. It must be new, empty, or the folder of
            an earlier demo.

    Returns:
        The evaluations and three example verdicts. Printing the result gives a summary.

    Raises:
        EarwitnessError: If the folder has other files in it, or a file cannot be written.
    """
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARK).exists():
        raise EarwitnessError(f"{folder}: holds files that the demo did not make; choose a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    _write_lines(folder / _MARK, [NOTICE])

    with stage("Simulating voices", 2) as advance:
        write_audio(folder / "train", simulate(80, seed=1))
        advance(1)
        write_audio(folder / "eval", testing := simulate(30, sessions=4, seed=2))
    enroll, trials = _write_protocol(folder, testing)

    system = train(folder / "train", recipe="baseline", settings=SETTINGS)
    system.save(folder / "model.safetensors")
    evaluations = {}
    for seconds in (1, 2, 4):
        spans = ("\t" if recording.session == "session0" else f"0\t{seconds}" for recording in testing)
        rows = [f"{recording.id}\teval/{recording.id}\t{span}" for recording, span in zip(testing, spans, strict=True)]
        manifest = _write_lines(folder / f"{seconds}s.tsv", ["id\tpath\tstart\tend", *rows])
        scores = system.score(manifest, trials, enroll)
        scores.save(folder / f"{seconds}s.scores")
        evaluations[f"{seconds} s tests"] = evaluate(scores)
    under_attack, verdicts = _evaluate_under_attack(system, folder, testing)
    write_report(folder / "report.html", evaluations | {"4 s, with spoofs": under_attack}, NOTICE)
    return Demo(folder, evaluations, verdicts)


def _write_protocol(folder: Path, testing: list[Recording]) -> tuple[Path, Path]:
    """Write the enrolment list and the trial list, and return their paths.

    A speaker's first session is the enrolment. The other sessions are tested against every model of the same gender.
    """
    enrolled = [recording for recording in testing if recording.session == "session0"]
    tests = [recording for recording in testing if recording.session != "session0"]
    models, trials = [], []
    for name, gender in {recording.speaker: recording.gender for recording in enrolled}.items():
        models.append(" ".join([str(name), *(recording.id for recording in enrolled if recording.speaker == name)]))
        for test in tests:
            if test.gender == gender:
                trials.append(f"{name} {test.id} {'target' if test.speaker == name else 'nontarget'}")
    return _write_lines(folder / "enroll.txt", models), _write_lines(folder / "trials.txt", trials)


def _evaluate_under_attack(
    system: System, folder: Path, testing: list[Recording]
) -> tuple[Evaluation, dict[str, Verdict]]:
    """Evaluate with one vocoded test recording aimed at each speaker, and give three verdicts on longer speech."""
    rng = np.random.default_rng(3)
    spoofs = [
        replace(test, id=f"{test.speaker}.wav", audio=Audio((vocoded(test.audio.read(RATE), RATE, rng), RATE)))
        for test in testing
        if test.id.endswith("session1/0.wav")
    ]
    write_audio(folder / "spoofs", spoofs)
    rows = [f"{recording.id}\teval/{recording.id}\tbonafide" for recording in testing]
    rows += [f"spoof-{spoof.speaker}\tspoofs/{spoof.id}\tvocoder" for spoof in spoofs]
    manifest = _write_lines(folder / "spoof.tsv", ["id\tpath\tattack", *rows])
    lines = [f"{line} bonafide" for line in (folder / "trials.txt").read_text().splitlines()]
    lines += [f"{spoof.speaker} spoof-{spoof.speaker} spoof vocoder" for spoof in spoofs]
    scores = system.score(manifest, _write_lines(folder / "spoof-trials.txt", lines), folder / "enroll.txt")

    def joined(recordings: Sequence[Recording]) -> Floats:
        return np.concatenate([recording.audio.read(RATE) for recording in recordings])

    known, same, other = joined(testing[:4]), joined(testing[4:8]), joined(testing[16:20])
    questioned = {"The same voice": same, "Another voice": other, "A vocoded copy": vocoded(same, RATE, rng)}
    return evaluate(scores), {name: system.compare((known, RATE), (audio, RATE)) for name, audio in questioned.items()}


def write_audio(root: Path, recordings: Sequence[Recording]) -> None:
    """Write simulated recordings as `speaker/session/file.wav`."""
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
