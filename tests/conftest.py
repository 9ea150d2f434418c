import logging
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import earwitness as ew
from earwitness import cli
from earwitness.augmentation.attacks import vocoded
from earwitness.augmentation.voices import RATE, simulate
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.extractors.registry import register_extractor
from earwitness.runtime.progress import log
from earwitness.studies.demo import write_audio

settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SMALL = {"ubm.components": 32, "extractor.rank": 30}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def training():
    return simulate(40, sessions=3, files=1, seconds=4, seed=1)


@pytest.fixture(scope="session")
def testing():
    return simulate(12, sessions=4, files=1, seconds=6, seed=2)


@pytest.fixture(scope="session")
def speech(testing):
    return testing[0].audio.read(RATE)


@pytest.fixture(scope="session")
def protocol(testing):
    """Two sessions enrol each speaker, and the others test every model of the same gender."""
    enrolment, genders = {}, {}
    for recording in testing:
        if recording.session < "session2":
            enrolment.setdefault(recording.speaker, []).append(recording.id)
            genders[recording.speaker] = recording.gender
    trials = [
        (model, test.id, "target" if test.speaker == model else "nontarget")
        for model in enrolment
        for test in testing
        if test.session >= "session2" and test.gender == genders[model]
    ]
    return trials, enrolment


@pytest.fixture(scope="session")
def system(training):
    return ew.train(training, recipe="baseline", settings=SMALL)


def spoofs_of(recordings, attack="S1", forge=vocoded):
    rng = np.random.default_rng(5)
    return [
        replace(r, id=f"{attack}/{r.id}", audio=ew.Audio((forge(r.audio.read(RATE), RATE, rng), RATE)), attack=attack)
        for r in recordings
    ]


@pytest.fixture(scope="session")
def training_spoofs(training):
    return spoofs_of(training)


@pytest.fixture(scope="session")
def testing_spoofs(testing):
    return spoofs_of([recording for recording in testing if recording.session >= "session2"])


@pytest.fixture(scope="session")
def attacked(protocol, testing_spoofs):
    """The protocol, and each spoof aimed at its own speaker."""
    trials = [(*trial, "bonafide") for trial in protocol[0]]
    return trials + [(spoof.speaker, spoof.id, "spoof", spoof.attack) for spoof in testing_spoofs], protocol[1]


@pytest.fixture(scope="session")
def guarded(training, training_spoofs):
    """The default recipe, with everything that it has."""
    return ew.train(training, training_spoofs, settings=SMALL | {"extractor.iterations": 4})


@pytest.fixture
def trainings():
    """Register an i-vector extractor that lists the training set and the result of every call to `train`."""
    calls = []

    class Recorded(IvectorExtractor):
        @classmethod
        def train(cls, data, recipe):
            trained = IvectorExtractor.train(data, recipe)
            calls.append((data, trained.extractor))
            return trained

    register_extractor(Recorded)
    yield calls
    register_extractor(IvectorExtractor)


@pytest.fixture(scope="session", autouse=True)
def no_user_default(tmp_path_factory):
    """Hide the user's default model and setup's downloads from every test, fixture and child process."""
    folder = tmp_path_factory.mktemp("user")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("EARWITNESS_MODEL", raising=False)
        patch.delenv("EARWITNESS_MIRROR", raising=False)
        patch.setenv("HF_HUB_ETAG_TIMEOUT", "30")  # the tests' hubs are on loopback, whatever the real one needs
        patch.setenv("EARWITNESS_MODEL_FOLDER", str(folder / "models"))
        patch.setenv("EARWITNESS_SETUP_CACHE", str(folder / "cache"))
        yield


@pytest.fixture(autouse=True)
def temporary_store(tmp_path, monkeypatch):
    monkeypatch.setenv("EARWITNESS_STORE", str(tmp_path / "voiceprints.sqlite"))


@pytest.fixture(scope="session")
def files(tmp_path_factory, training, testing, protocol, system):
    """The same corpus, lists and model on disk."""
    folder = tmp_path_factory.mktemp("files")
    write_audio(folder / "train", training)
    write_audio(folder / "eval", testing)
    trials, enrolment = protocol
    (folder / "trials.txt").write_text("".join(" ".join(trial) + "\n" for trial in trials))
    (folder / "enroll.txt").write_text("".join(" ".join([name, *ids]) + "\n" for name, ids in enrolment.items()))
    system.save(folder / "model.safetensors")
    return folder


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command line in this process. Returns its exit status, standard output and standard error."""
    monkeypatch.delenv("EARWITNESS_TRACEBACK", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["earwitness", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        log.handlers.clear()
        log.setLevel(logging.NOTSET)
        return stop.value.code or 0, *capsys.readouterr()

    return run
