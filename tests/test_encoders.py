"""Neural encoders, stood in for by a function of the long-term spectrum and by a small ONNX graph."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import kaldi_native_fbank as knf
import numpy as np
import onnx
import pytest
from conftest import SMALL
from hypothesis import given
from hypothesis import strategies as st

import earwitness as ew
from earwitness.audio.decoders import BLOCK
from earwitness.augmentation.voices import RATE
from earwitness.backend.calibration import LabelledScores, subsystem_shares
from earwitness.backend.duration import Drift
from earwitness.extractors.encoder import _test_voice, pooled
from earwitness.extractors.onnx_graph import OnnxGraph
from earwitness.features.pauses import with_short_pauses
from earwitness.features.segments import Segment
from earwitness.features.speech import detect_speech

NEURAL = {"augmentation.channels": 0, "calibration.conditions": 4, "copies.seconds": [0.5, 1]}
FRONT_END = ew.FrontEnd(deltas=0, energy=False)


def spectrum(samples):
    frames = FRONT_END.statics((samples, RATE))
    loud = frames[frames[:, 0] >= np.median(frames[:, 0]), 1:]
    return np.r_[loud.mean(axis=0), loud.std(axis=0)]


def graph(source="feats", output="embs", seed=0, frames="T"):
    """Return a graph that gives the root mean square over time of each of 24 rectified mixtures of the filters."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
        encoder (float[B, {frames}, 80] {source}) => (float[B, 24] {output}) {{
            mixed = MatMul({source}, weights)
            kept = Relu(mixed)
            squares = Mul(kept, kept)
            mean = ReduceMean<axes = [1], keepdims = 0>(squares)
            {output} = Sqrt(mean)
        }}""")
    weights = np.random.default_rng(seed).standard_normal((80, 24), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights - weights.mean(axis=0), "weights"))
    return model.SerializeToString()


@pytest.fixture(scope="module")
def neural(training):
    return ew.train(training, extractor=spectrum, settings=NEURAL)


def test_any_callable_goes_through_the_whole_back_end(neural, testing, protocol):
    embeddings = neural.embed(testing)
    np.testing.assert_allclose(embeddings.vectors[0], spectrum(testing[0].audio.read(RATE)), rtol=1e-5)
    evaluation = ew.evaluate(scores := neural.score(testing, *protocol))
    assert evaluation.eer < 0.2 and evaluation.cllr < 0.7
    np.testing.assert_allclose(neural.score(embeddings, *protocol).values, scores.values, atol=1e-5)
    assert (
        neural.compare(testing[0].audio, testing[1].audio).llr > neural.compare(testing[0].audio, testing[-1].audio).llr
    )
    with pytest.raises(ew.EarwitnessError, match="no UBM"):
        neural.score(testing, *protocol, method="gmm-ubm")


def test_its_uncertainty_is_learned_from_crops_and_feeds_every_scorer(training, testing, protocol):
    def noisy(samples):
        """Its error has a variance of 1 / seconds in each dimension, which swamps the spectrum's."""
        rng = np.random.default_rng(list(hashlib.sha256(samples).digest()))
        speech, _ = detect_speech(FRONT_END.statics((samples, RATE))[:, 0], FRONT_END.speech_range_db, margin=1)
        return spectrum(samples) / 50 + 9 + rng.standard_normal(38) / np.sqrt(speech.sum() / 100)

    system = ew.train(training, extractor=noisy, settings=NEURAL | {"calibration.folds": 0})
    uncertain = system.model.subsystems["main"].backend.duration(np.zeros((2, 38)), np.array([0.5, 1]))
    np.testing.assert_allclose(uncertain.scales * np.trace(uncertain.shape) / 38, [2, 1], rtol=0.9)
    assert uncertain.scales[0] > 1.3 * uncertain.scales[1]
    embeddings = system.embed(testing)
    for method in ("ud", "rs-ud", "rs-mi"):
        uncertain_scores, certain_scores = (
            system.score(
                embeddings, *protocol, method=method, settings={"scoring.weight": weight}, calibrated=False
            ).values
            for weight in (1, 0)
        )
        assert np.abs(uncertain_scores - certain_scores).max() > 0.1


def test_the_drift_of_short_speech_is_found_and_undone(rng):
    direction, seconds = rng.normal(size=6), rng.uniform(0.5, 8, 4000)
    errors = direction * (1 / (seconds + 1) - 1 / 31)[:, None] + rng.normal(0, 0.1, (4000, 6))
    drift = Drift.of(errors, seconds, np.full(4000, 30.0))
    np.testing.assert_allclose(drift.direction, direction, atol=0.02)
    np.testing.assert_allclose(drift(direction / (seconds[:, None] + 1), seconds), 0, atol=0.02)


def test_a_saved_model_knows_its_callable_again(neural, testing, protocol, tmp_path):
    neural.save(path := tmp_path / "model")
    expected, bare = neural.score(testing, *protocol).values, ew.load(path)
    np.testing.assert_array_equal(
        ew.load(path, lambda samples, rate: spectrum(samples) * (rate // RATE)).score(testing, *protocol).values,
        expected,
    )
    np.testing.assert_allclose(bare.score(neural.embed(testing), *protocol).values, expected, atol=1e-5)
    assert bare.fingerprint == neural.fingerprint
    for system, cause in (
        (bare, "extractor=that_callable"),
        (ew.load(path, lambda x: spectrum(x)[::-1]), "not the one"),
    ):
        with pytest.raises(ew.EarwitnessError, match=cause):
            system.embed(testing)
    with pytest.raises(ew.EarwitnessError, match="has no encoder named neural"):
        ew.load(extractor=spectrum)


def test_the_test_voice_never_changes():
    voice = _test_voice(RATE)
    np.testing.assert_allclose([voice.std(), voice[1234], voice[40_000]], [0.115591, -0.049674, -0.002613], atol=1e-6)


def test_a_callable_is_called_by_one_thread_at_a_time_and_may_overwrite_its_samples(neural, testing, tmp_path):
    inside, most = [], []

    def careless(samples):
        inside.append(1)
        time.sleep(0.002)
        most.append(len(inside))
        vector, samples[:] = spectrum(samples), inside.pop()
        return vector[None].tolist()

    neural.save(tmp_path / "model")
    for _ in range(2):
        np.testing.assert_array_equal(
            ew.load(tmp_path / "model", careless).embed(testing).vectors, neural.embed(testing).vectors
        )
    assert max(most) == 1


@pytest.mark.parametrize(
    ("extractor", "cause"),
    [
        (lambda x: 1 / 0, "failed on 3.00 s of sound .ZeroDivisionError"),
        (lambda x: np.ones((5, 5)), r"shape \(5, 5\)"),
        (lambda x: np.full(5, np.nan), "NaN"),
        (lambda x: np.random.default_rng().random(50), "dropout"),
        (lambda x: x[: 10 + (len(x) != 3 * RATE)] + 1, "gave 11 numbers, and 10 before"),
    ],
)
def test_a_faulty_callable_is_explained(training, extractor, cause):
    with pytest.raises(ew.EarwitnessError, match=cause):
        ew.train(training, extractor=extractor, settings=NEURAL)


@given(st.lists(st.tuples(st.floats(0.5, 4), st.floats(0, 4)), min_size=1, max_size=4), st.floats(1, 12))
def test_pieces_keep_all_the_speech_and_little_of_long_pauses(speech, stretches, longest):
    parts = [
        part
        for seconds, pause in stretches
        for part in (speech[RATE : RATE + int(seconds * RATE)], np.zeros(int(pause * RATE), np.float32))
    ]
    audio = ew.Audio((samples := np.concatenate(parts), RATE))
    pieces = list(with_short_pauses(Segment.of(audio, FRONT_END), longest, 1))
    kept, flags = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
    assert max(len(piece.samples) for piece in pieces) <= (longest + 0.05) * RATE
    if (found := FRONT_END.frames(audio).speech).any():
        assert 0 <= flags.sum() - found.sum() * FRONT_END.hop < 0.04 * RATE
        assert np.diff(np.flatnonzero(np.r_[1, flags, 1])).max() < 1.05 * RATE
        assert np.square(kept).sum() > 0.99 * np.square(samples).sum()


def test_silence_and_length_do_not_change_an_embedding(neural, speech):
    hush = np.zeros(BLOCK - len(speech) // 2, np.float32)  # so the first block of samples ends within the speech
    plain, padded, long = neural.embed(
        {at: (samples, RATE) for at, samples in enumerate([speech, np.r_[hush, speech, hush], np.tile(speech, 12)])}
    ).vectors
    assert max(np.linalg.norm(vector - plain) for vector in (padded, long)) < 0.1 * np.linalg.norm(plain)
    np.testing.assert_allclose(pooled([(np.array([2.0, 0]), 3), (np.array([0, 2.0]), 4)]), [1.2, 1.6])


def test_several_extractors_and_a_detector_give_one_calibrated_score(
    training, training_spoofs, testing, testing_spoofs, attacked, tmp_path
):
    def useless(samples):
        return np.random.default_rng(list(hashlib.sha256(samples).digest())).standard_normal(8)

    extractors = {"neural": spectrum, "useless": useless}
    settings = (
        SMALL | NEURAL | {"augmentation.speeds": [1.1], "augmentation.recordings": 1, "calibration.weigh_streams": True}
    )
    settings |= {"spoofing.detector": "excitation", "streams.neural.backend.cohort": 25}
    system = ew.train(training, training_spoofs[::3], recipe="baseline", extractor=extractors, settings=settings)
    shares = {name: subsystem.share for name, subsystem in system.model.subsystems.items()}
    assert sum(shares.values()) == pytest.approx(1) and shares["main.useless"] < min(
        shares["main"], shares["main.neural"]
    )
    assert len(system.model.subsystems["main.neural"].backend.cohort.vectors) == 25
    scores = system.score(testing + testing_spoofs, *attacked)
    figures = ew.evaluate(scores).as_dict()
    assert figures["eer"] < 0.1 and figures["spoof_eer"] < 0.1 and figures["cllr"] < 0.7
    system.save(tmp_path / "model")
    np.testing.assert_array_equal(
        ew.load(tmp_path / "model", extractors).score(testing + testing_spoofs, *attacked).values, scores.values
    )


def test_shares_are_those_of_the_best_linear_score(rng):
    is_target, gaps, spreads = np.arange(40_000) < 10_000, np.array([1.0, 6, -1]), np.array([1.0, 4, 1])
    scores = is_target[:, None] * gaps + rng.standard_normal((40_000, 3)) * spreads
    np.testing.assert_allclose(
        subsystem_shares(LabelledScores(scores, is_target, None, None)), [1 / 1.375, 0.375 / 1.375, 0], atol=0.06
    )


@pytest.mark.parametrize(
    ("names", "window", "scale"), [(("feats", "embs"), "hamming", 32768), (("feature", "embedding"), "povey", 1)]
)
def test_filter_banks_are_kaldis_in_either_convention(speech, names, window, scale):
    options = knf.FbankOptions()
    options.frame_opts.dither, options.frame_opts.window_type, options.mel_opts.num_bins = 0, window, 80
    reference, samples = knf.OnlineFbank(options), np.r_[speech, np.zeros(2000, np.float32)]
    reference.accept_waveform(RATE, (samples * scale).tolist())
    expected = np.stack([reference.get_frame(at) for at in range(reference.num_frames_ready)])
    np.testing.assert_allclose(
        OnnxGraph(graph(*names), "", "auto", RATE).filter_banks(samples), expected - expected.mean(axis=0), atol=0.02
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (graph()[:900], "not a whole ONNX graph"),
        (graph("x"), "set encoder.convention"),
        (graph(frames=200), "any number of frames"),
        (None, "no such encoder"),
    ],
    ids=["cut", "foreign", "fixed", "missing"],
)
def test_an_unusable_graph_is_one_line(run, files, tmp_path, content, cause):
    if content:
        (tmp_path / "e.onnx").write_bytes(content)
    status, _, err = run(
        "train",
        files / "train",
        "--recipe",
        "neural",
        "--set",
        f"encoder.source={tmp_path / 'e.onnx'}",
        "--out",
        tmp_path / "m",
    )
    assert (status, err.count("\n")) == (2, 1) and cause in err and "e.onnx" in err


def test_a_model_pins_its_graph_and_finds_it_beside_itself(run, files, tmp_path, testing, protocol):
    (source := tmp_path / "e.onnx").write_bytes(graph())
    options = [f"--set={key}={value}" for key, value in (NEURAL | {"encoder.source": source}).items()]
    assert run("train", files / "train", "--recipe", "neural", *options, "--out", tmp_path / "model")[0] == 0
    system = ew.load(tmp_path / "model")
    assert system.recipe.encoder.sha256 == hashlib.sha256(graph()).hexdigest()
    scores = system.score(testing, *protocol)
    assert ew.evaluate(scores).eer < 0.35

    (moved := tmp_path / "elsewhere").mkdir()
    shutil.copy(tmp_path / "model", moved)
    source.write_bytes(graph(seed=1))
    with pytest.raises(ew.EarwitnessError, match="is pinned to"):
        ew.load(moved / "model").embed(testing)
    (moved / "e.onnx").write_bytes(graph())
    for found in (ew.load(moved / "model"), ew.load(tmp_path / "model", moved / "e.onnx")):
        np.testing.assert_array_equal(found.score(testing, *protocol).values, scores.values)


class Hub(BaseHTTPRequestHandler):
    """Serve as much of Hugging Face's protocol as its client needs for one file."""

    def do_HEAD(self):
        content, path = graph(), self.path.partition("?")[0]
        if path.endswith("/tree/main"):
            content = json.dumps(
                [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in ("README.md", "encoder.onnx")]
            ).encode()
        self.send_response(404 if "/nobody/" in path else 200)
        for header in {"Content-Length": len(content), "ETag": '"abc"', "X-Repo-Commit": "1" * 40}.items():
            self.send_header(*header)
        self.end_headers()
        self.server.paths.append(path)
        self.wfile.write(content * (self.command == "GET"))

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def test_an_encoder_in_a_repository_is_fetched_once(files, tmp_path):
    program = """if True:
        import sys, earwitness as ew
        from earwitness.extractors.onnx_graph import open_graph
        address = {"encoder.source": "maker/network", "encoder.file": "network.onnx", "encoder.precision": "float32"}
        named = ew.load_recipe("neural", address).encoder
        pinned = open_graph(named, 16000)[1]
        print(pinned.sha256, open_graph(named.model_copy(update={"source": "a/b", "file": ""}), 16000)[1].file)
        open_graph(pinned, 16000)
        try:
            ew.train(sys.argv[1], recipe="neural", settings={"encoder.source": "nobody/nothing"})
        except ew.EarwitnessError as error:
            print(error)
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub_variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        done = subprocess.run(
            [sys.executable, "-c", program, files / "train"],
            env={name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ} | hub_variables,
            capture_output=True,
            text=True,
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    found, refused = done.stdout.splitlines()
    assert found == f"{hashlib.sha256(graph()).hexdigest()} encoder.onnx"
    assert "nobody/nothing" in refused and "cannot be fetched" in refused
    assert server.paths.count("/maker/network/resolve/main/network.onnx") == 2
