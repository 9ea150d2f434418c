"""`setup` and the user's default model, with a small ONNX graph and simulated voices."""

import io
import shutil
import tomllib
from dataclasses import replace

import pytest
import soundfile
from archive_server import serving, tar_of
from released.observations import AUDIO, FOLDER
from test_encoders import graph
from threadpoolctl import threadpool_limits

import earwitness as ew
from earwitness.augmentation.voices import RATE, simulate
from earwitness.data.open_corpora import LIBRISPEECH, SETUP_CORPORA
from earwitness.model.bundled import todays_bundled_model
from earwitness.model.default import default_file
from earwitness.studies.demo import write_audio

QUICK = {"augmentation.channels": 0, "calibration.conditions": 0, "calibration.folds": 0, "copies.seconds": [1]}


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Give each test a user of its own, whose downloads can reach only this server."""
    monkeypatch.setenv("EARWITNESS_MODEL_FOLDER", str(tmp_path / "models"))
    monkeypatch.setenv("EARWITNESS_SETUP_CACHE", str(tmp_path / "cache"))
    with serving(monkeypatch) as server:
        monkeypatch.setenv("EARWITNESS_MIRROR", server.url)
        yield server


@pytest.fixture
def encoder(tmp_path):
    (path := tmp_path / "given/encoder.onnx").parent.mkdir()
    path.write_bytes(graph())
    return path


@pytest.fixture(scope="module")
def voices():
    """Each speaker's sessions share a channel, so that even the small graph tells speakers apart."""
    return [replace(r, session=str(at % 3)) for at, r in enumerate(simulate(24, 1, files=3, seconds=2, seed=3))]


@pytest.fixture(scope="module")
def few_speakers(voices, tmp_path_factory):
    write_audio(folder := tmp_path_factory.mktemp("few"), voices[:12])
    return folder


@pytest.fixture(scope="module")
def fitted(voices, tmp_path_factory):
    """Two calibrated models with one extractor and different back ends. The encoder file that they name is gone."""
    (path := tmp_path_factory.mktemp("fitted") / "encoder.onnx").write_bytes(graph())
    systems = [ew.train(part, extractor=path, settings=QUICK) for part in (voices[:36], voices[36:])]
    trials = [(a.id, b.id, "target" if a.speaker == b.speaker else "nontarget") for a in voices for b in voices]
    embeddings = systems[0].embed(voices)
    path.unlink()
    return [system.calibrate(embeddings, trials) for system in systems]


@pytest.fixture
def set_up(few_speakers, encoder):
    """Run `setup` with a system that is fitted already."""
    return lambda system: ew.setup(few_speakers, encoder=encoder, fit=lambda *_: system)


@pytest.fixture(scope="module")
def bundled():
    return ew.load("bundled")


def as_librispeech(voices):
    files = {}
    for at, recording in enumerate(voices):
        soundfile.write(buffer := io.BytesIO(), recording.audio.read(RATE), RATE, format="FLAC")
        speaker, chapter = at // 3, at
        files[f"LibriSpeech/dev-clean/{speaker}/{chapter}/{speaker}-{chapter}-0000.flac"] = buffer.getvalue()
    return tar_of(files)


def test_setup_resumes_after_each_failure_and_makes_the_default(server, encoder, voices, fitted, tmp_path, caplog, run):
    first = replace(LIBRISPEECH, archives=(server.publish("first.tar.gz", as_librispeech(voices[:6])),))
    second = replace(first, prefix="xx", archives=(server.publish("second.tar.gz", as_librispeech(voices[6:9])),))
    withheld = server.files.pop("second.tar.gz")
    with pytest.raises(ew.EarwitnessError, match=r"second\.tar\.gz: cannot be downloaded \(HTTP 404"):
        ew.setup(encoder=encoder, corpora=[first, second])
    assert f"MB: {server.url}/second.tar.gz" in caplog.text and "CC BY 4.0" in caplog.text

    def interrupted_fit(corpora, source, resume):
        resume.mkdir()
        raise KeyboardInterrupt

    def resumed_fit(corpora, source, resume):
        assert [{recording.speaker for recording in corpus} for corpus in corpora] == [{"ls0", "ls1"}, {"xx0"}]
        assert source == encoder and resume.is_dir()
        return fitted[0]

    server.files["second.tar.gz"] = withheld
    with pytest.raises(KeyboardInterrupt):
        ew.setup(encoder=encoder, corpora=[first, second], fit=interrupted_fit)
    assert not list((tmp_path / "models").iterdir())
    system = ew.setup(encoder=encoder, corpora=[first, second], fit=resumed_fit)
    assert [path for path, _ in server.requests] == ["/first.tar.gz", "/second.tar.gz", "/second.tar.gz"]
    assert {path.name for path in (tmp_path / "cache").iterdir()} - {"setup.lock"} == {"first.tar.gz", "second.tar.gz"}

    shutil.rmtree(tmp_path / "cache")
    encoder.unlink()
    assert ew.load().compare(AUDIO["ann1"], AUDIO["ann2"]).model_fingerprint == system.fingerprint
    described = run("info")[1]
    assert described.startswith(f"# In use: {default_file()}, because `earwitness setup` made it")
    assert tomllib.loads(described)["encoder"]["source"] == str(default_file().with_name("encoder.onnx"))


def test_the_command_shows_the_sizes_before_it_downloads(server, encoder, run):
    status, _, err = run("setup", "--encoder", encoder)
    assert status == 2 and len(server.requests) == 1
    for archive in (archive for corpus in SETUP_CORPORA for archive in corpus.archives):
        assert err.index(f"{archive.size / 1e6:.0f} MB: {server.url}/{archive.name}") < err.index("error:")


def test_faults_show_before_any_download(server, encoder, tmp_path, run):
    (tmp_path / "encoder.onnx").write_bytes(graph()[:100])
    for arguments, message in (
        (["--encoder", "camplus"], "no such encoder file; give an ONNX file, or one of campplus, resnet34"),
        (["--encoder", tmp_path / "encoder.onnx"], "not a whole ONNX graph"),
        (["--encoder", encoder, "--out", tmp_path / "model"], "which another file has"),
        (["--encoder", encoder, "--out", encoder], "is also an input"),
        (["--encoder", encoder, "--data", tmp_path / "absent"], "no such file or folder"),
        (["--encoder", encoder, "--data", FOLDER / "embeddings/default.npz"], "setup takes audio"),
        (["--encoder", encoder, "--undo"], "--undo takes no"),
    ):
        status, _, err = run("setup", *arguments)
        assert status == 2 and message in err
    huge = replace(LIBRISPEECH, archives=(replace(LIBRISPEECH.archives[0], size=10**18),))
    with pytest.raises(ew.EarwitnessError, match="MB free, and setup needs about"):
        ew.setup(encoder=encoder, corpora=[huge])
    assert not server.requests


def test_an_uncalibrated_fit_is_written_only_to_out(server, encoder, few_speakers, tmp_path, run):
    status, _, err = run("setup", "--encoder", encoder, "--data", few_speakers)
    assert status == 2 and "was not made the default: these speakers are too few" in err
    status, out, _ = run("setup", "--encoder", encoder, "--data", few_speakers, "--out", tmp_path / "model")
    assert status == 0 and f"--model {tmp_path / 'model'}" in out
    assert not server.requests and not list((tmp_path / "models").iterdir())
    encoder.unlink()
    assert ew.load(tmp_path / "model").embed([AUDIO["ann1"]]).vectors.any()


def test_a_model_that_could_never_accept_is_not_made_the_default(fitted, set_up, voices):
    few = voices[:18]
    trials = [(a.id, b.id, "target" if a.speaker == b.speaker else "nontarget") for a in few for b in few]
    with pytest.raises(ew.EarwitnessError, match="could never accept"):
        set_up(fitted[0].calibrate(few, trials))
    assert default_file() is None


@threadpool_limits.wrap(1)  # idle BLAS threads would spin through the bundled model's many small decompositions
def test_every_store_keeps_the_model_that_made_it(fitted, set_up, bundled, tmp_path, caplog, run):
    first, second = fitted
    assert first.provenance.extractor == second.provenance.extractor
    made = {}

    def enrol_and_check(name, system):
        ew.Voiceprints(tmp_path / name, default := ew.load()).enroll(
            "ann", AUDIO["ann1"], force=True
        )  # it is simulated
        made[name] = system.fingerprint
        verdicts = {name: ew.Voiceprints(tmp_path / name, default).verify("ann", AUDIO["ann2"]) for name in made}
        assert {name: verdict.model_fingerprint for name, verdict in verdicts.items()} == made

    enrol_and_check("before", bundled)
    enrol_and_check("first", set_up(first))
    enrol_and_check("second", set_up(second))
    stored = ew.load().embed({"ann": AUDIO["ann1"]})
    assert "bundled model is your default again" in run("setup", "--undo")[1]
    assert "no setup to undo" in run("setup", "--undo")[1]
    enrol_and_check("after", bundled)
    assert ew.load().compare(stored, AUDIO["ann2"]).model_fingerprint == second.fingerprint
    assert "before: was made with the bundled model, so that model is used" in caplog.text
    assert "earwitness migrate" in caplog.text


def test_the_bundled_model_is_known_without_reading_it(bundled):
    known = todays_bundled_model()
    assert (known.extractor, known.fingerprint) == (bundled.provenance.extractor, bundled.model.lineage[0])


def test_the_option_comes_before_the_variable_and_that_before_setup(fitted, set_up, bundled, monkeypatch, run):
    assert run("info")[1].startswith("# In use: the bundled model, because this user has no default")
    system = set_up(fitted[0])
    assert run("info", "bundled")[1] == bundled.describe()
    monkeypatch.setenv("EARWITNESS_MODEL", "bundled")
    assert run("info")[1].startswith("# In use: the bundled model, because EARWITNESS_MODEL names it")
    assert ew.load(default_file()).fingerprint == system.fingerprint
    monkeypatch.setenv("EARWITNESS_MODEL", "absent")
    assert "absent: no such model file; it is in use because EARWITNESS_MODEL" in run("info")[2]


@pytest.mark.parametrize("fault", ["cut", "missing", "record"])
def test_a_damaged_default_is_an_error_until_setup_or_undo(fitted, set_up, tmp_path, run, fault):
    for remedy in (lambda: set_up(fitted[0]), ew.undo_setup):
        set_up(fitted[0])
        path = tmp_path / "models/default" if fault == "record" else default_file()
        path.write_bytes(path.read_bytes()[:20])
        if fault == "missing":
            path.unlink()
        status, _, err = run("compare", AUDIO["ann1"], AUDIO["ann2"])
        assert status == 2 and str(path) in err and "`earwitness setup --undo`" in err
        remedy()
        assert run("info")[0] == 0
