"""ONNX graphs: their metadata, sample rates, quantisation and downloads, on small networks with random weights."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
import soxr

import earwitness as ew
from earwitness.augmentation.voices import RATE
from earwitness.extractors.calibration_sounds import calibration_sound
from earwitness.extractors.encoder import Encoder
from earwitness.extractors.graph_editing import Graph
from earwitness.extractors.onnx_graph import OnnxGraph, open_graph
from earwitness.extractors.published import PUBLISHED
from earwitness.extractors.quantisation import _rounded
from earwitness.extractors.segment_pooling import pool_once_per_segment
from earwitness.extractors.sessions import cpu_session
from earwitness.extractors.settings import EncoderSettings, ExtractorRecipe
from earwitness.model.encoders import open_encoders

SHERPA = {"framework": "3d-speaker", "normalize_samples": "1", "feature_normalize_type": "global-mean"}
POOLING = "pooled = AveragePool<kernel_shape = [50], strides = [50], ceil_mode = 1>(neck)"
PADDED_POOLING = "padded = Pad(neck, nothing)\n" + POOLING.replace("neck", "padded")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/earwitness/encoders"


@cache
def network(source="feature", pooling=POOLING, repeats=50, ending="embedding = Identity(means)", **metadata):
    """Return a small CAM++: a residual block on the time-frequency map, and a dense layer with a context mask."""
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13]>
        encoder (float[B, T, 80] {source}) => (float[B, 24] embedding)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] three = {{3}},
         int64[3] flat = {{1, 160, -1}}, int64[4] wide = {{1, 1, 1, {repeats}}}, int64[3] long = {{1, 16, -1}},
         int64[6] nothing = {{0, 0, 0, 0, 0, 0}}, float huge = {{1000.0}}> {{
            turned = Transpose<perm = [0, 2, 1]>({source})
            image = Unsqueeze(turned, one)
            stem = Conv<pads = [1, 1, 1, 1], strides = [4, 1]>(image, w_stem)
            stem_out = Relu(stem)
            inner = Conv<pads = [1, 1, 1, 1]>(stem_out, w_inner, b_inner)
            sum = Add(inner, stem_out)
            map = Relu(sum)
            columns = Reshape(map, flat)
            delay = Conv<pads = [2, 2], strides = [2]>(columns, w_delay)
            first = Relu(delay)
            bottleneck = Conv(first, w_neck)
            neck = Relu(bottleneck)
            local = Conv<pads = [2, 2], dilations = [2]>(neck, w_local)
            mean = ReduceMean<axes = [-1]>(neck)
            {pooling}
            single = Unsqueeze(pooled, three)
            expanded = Expand(single, wide)
            repeated = Reshape(expanded, long)
            shape = Shape(neck)
            length = Gather(shape, two)
            cut = Slice(repeated, zero, length, two)
            context = Add(mean, cut)
            logits = Conv(context, w_mask, b_mask)
            mask = Sigmoid(logits)
            masked = Mul(local, mask)
            joined = Concat<axis = 1>(first, masked)
            normal = BatchNormalization(joined, scale, shift, centre, variance)
            kept = Relu(normal)
            last = Conv(kept, w_last)
            out = Relu(last)
            means = ReduceMean<axes = [2], keepdims = 0>(out)
            {ending}
        }}""")
    rng = np.random.default_rng(0)
    shapes = {"stem": (8, 1, 3, 3), "inner": (8, 8, 3, 3), "delay": (16, 160, 5), "neck": (16, 16, 1)}
    shapes |= {"local": (8, 16, 3), "mask": (8, 16, 1), "last": (24, 24, 1)}
    values = {f"w_{name}": rng.normal(0, np.prod(shape[1:]) ** -0.5, shape) for name, shape in shapes.items()}
    values |= {name: rng.normal(0, 0.5, 8) for name in ("b_inner", "b_mask")}
    values |= {name: rng.normal(size=24) for name in ("scale", "shift", "centre")} | {"variance": rng.uniform(1, 2, 24)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v.astype(np.float32), k) for k, v in values.items())
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def distance(first, second):
    return np.linalg.norm(first - second) / np.linalg.norm(second)


def operators(content):
    return [node.op_type for node in onnx.load_from_string(content).graph.node]


@pytest.mark.parametrize(
    ("metadata", "named"),
    [(SHERPA, "feature"), ({"framework": "wespeaker", "normalize_samples": "0", "sample_rate": "16000"}, "feats")],
)
def test_sherpas_metadata_tell_the_convention(speech, metadata, named):
    expected = OnnxGraph(network(named, framework="pytorch"), "", "auto", RATE)(speech)
    np.testing.assert_array_equal(OnnxGraph(network("x", **metadata), "", "auto", RATE)(speech), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"framework": "nemo"}, "framework = 'nemo'"),
        ({"feature_normalize_type": "per_feature"}, "feature_normalize_type = 'per_feature'"),
        ({"normalize_samples": "0"}, "normalize_samples = '0'"),
        ({"sample_rate": "16k"}, "sample rate of '16k'"),
    ],
)
def test_metadata_that_ask_for_other_features_are_refused(change, cause):
    with pytest.raises(ew.EarwitnessError, match=f"e.onnx: .*{cause}"):
        OnnxGraph(network("x", **SHERPA | change), "e.onnx", "auto", RATE)


def test_a_graph_gets_the_rate_that_it_was_trained_on(speech):
    narrow = soxr.resample(speech, RATE, 8000)
    expected = OnnxGraph(network(), "", "auto", RATE)(soxr.resample(narrow, 8000, RATE))
    assert distance(OnnxGraph(network(), "", "auto", 8000)(narrow), expected) < 0.01
    expected = OnnxGraph(network(), "", "auto", 8000, graph_rate=8000)(narrow)
    assert distance(OnnxGraph(network(sample_rate="8000"), "", "auto", RATE)(speech), expected) < 0.01


def test_a_model_that_pins_no_rate_keeps_its_embeddings_and_says_so(speech, tmp_path, caplog):
    (source := tmp_path / "e.onnx").write_bytes(network())
    features, narrow = ew.FrontEnd(sample_rate=8000, high_hz=3800), soxr.resample(speech, RATE, 8000)
    graph, settings = open_graph(EncoderSettings(source=str(source), sample_rate=8000), 8000)
    recipe = ExtractorRecipe(features=features, encoder=settings.model_copy(update={"sample_rate": 0}))
    restored = Encoder.restore(Encoder.of(graph, settings, features).arrays(), recipe, None, tmp_path / "model")
    np.testing.assert_array_equal(restored.function(narrow), graph(narrow))
    assert "expects 16,000 Hz; train it again" in caplog.text
    assert open_graph(recipe.encoder, 8000)[1].sample_rate == 16_000


@pytest.mark.parametrize("group", ["encoder", "streams.other.encoder"])
def test_another_source_drops_what_described_the_last(group):
    pins = {"file": "a.onnx", "revision": "1" * 40, "sha256": "2" * 64, "convention": "wespeaker", "sample_rate": 8000}
    pinned = ew.load_recipe("baseline", {group: pins | {"source": "a/b", "thread_safe": True, "seconds": 9}})

    def changed(**changes):
        return list(ew.load_recipe(pinned, {group: changes}).by_subsystem().values())[-1].encoder

    assert changed(source="c/d") == EncoderSettings(source="c/d", seconds=9)
    assert changed(source="c/d", file="e.onnx").file == "e.onnx"
    assert changed(source="a/b") == changed()
    assert (changed(file="e.onnx").sha256, changed(file="e.onnx").revision) == ("", "1" * 40)


def test_a_chosen_convention_holds_for_the_file_that_is_passed_as_extractor(tmp_path):
    (source := tmp_path / "e.onnx").write_bytes(network("x"))
    recipe = ew.load_recipe("neural", {"encoder.convention": "wespeaker", "encoder.precision": "float32"})
    assert open_encoders(recipe, source)[0].encoder.convention == "wespeaker"


@pytest.mark.parametrize(
    ("changes", "is_rewritten"), [({}, True), ({"pooling": PADDED_POOLING}, True), ({"repeats": 60}, False)]
)
def test_context_masks_are_rewritten_only_where_nothing_changes(rng, changes, is_rewritten):
    graph = Graph(onnx.load_from_string(original := network(**changes)), "embedding")
    pool_once_per_segment(graph, [rng.standard_normal((frames, 80), np.float32) for frames in (60, 450)])
    rewritten = graph.rewritten().SerializeToString()
    assert ("AveragePool" not in operators(rewritten)) == is_rewritten
    sessions = cpu_session(rewritten), cpu_session(original)
    for frames in (50, 100, 101, 333):
        inputs = {"feature": rng.standard_normal((1, frames, 80), np.float32)}
        np.testing.assert_allclose(*(session.run(None, inputs)[0] for session in sessions), atol=1e-5)


def test_int8_embeddings_are_near_float32s_and_come_back_from_the_cache(testing, cache_folder):
    exact, fast = (OnnxGraph(network(), "", "auto", RATE, precision=name) for name in ("float32", "int8"))
    sounds = [recording.audio.read(RATE) for recording in testing[::7]]
    sounds += [sounds[0][:RATE], sounds[1] / 300, np.tile(sounds[2], 5)]
    expected, actual = (np.vstack(list(map(graph, sounds))) for graph in (exact, fast))
    assert 0 < np.square(actual - expected).mean() < 0.05 * expected.var(axis=0).mean()

    (path,) = cache_folder.iterdir()
    stored, written = path.read_bytes(), path.stat().st_mtime_ns
    kinds = operators(stored[32:])
    assert (kinds.count("QLinearConv"), kinds.count("Conv"), kinds.count("QLinearAdd")) == (6, 1, 1)
    for again in (OnnxGraph(network(), "", "3d-speaker", RATE, RATE, "int8"), pickle.loads(pickle.dumps(fast))):
        np.testing.assert_array_equal(again(sounds[0])[0], actual[0])
    assert list(cache_folder.iterdir()) == [path] and path.stat().st_mtime_ns == written

    path.write_bytes(stored[:-500] + bytes(500))
    np.testing.assert_array_equal(OnnxGraph(network(), "", "3d-speaker", RATE, RATE, "int8")(sounds[0])[0], actual[0])
    assert path.read_bytes() == stored


def test_int8_needs_no_cache(speech, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder would be")
    graph = OnnxGraph(network(), "", "auto", RATE, precision="int8")
    assert graph.precision == "int8" and distance(graph(speech), OnnxGraph(network(), "", "auto", RATE)(speech)) < 0.05


def test_a_graph_that_int8_would_spoil_stays_in_float32(speech, tmp_path, caplog):
    (source := tmp_path / "e.onnx").write_bytes(network(ending="scaled = Mul(means, huge)\nembedding = Sin(scaled)"))
    graph, pinned = open_graph(EncoderSettings(source=str(source), precision="int8"), RATE)
    assert pinned.precision == "float32" and "e.onnx: runs in float32 and not int8" in caplog.text
    np.testing.assert_array_equal(graph(speech), OnnxGraph(source.read_bytes(), "", "auto", RATE)(speech))


def test_no_pair_of_weights_can_saturate_16_bits(rng):
    integers, units = _rounded(weights := rng.normal(size=(200, 6, 3)), np.zeros(200))
    assert 255 * np.abs(integers[:, 0::2].astype(int) + integers[:, 1::2]).max() < 2**15
    assert np.abs(integers).max() > 100 and (np.abs(integers - weights / units[:, None, None]) <= 0.5).all()


def test_calibration_sounds_are_fixed():
    sound = calibration_sound(1, RATE)
    np.testing.assert_allclose([sound.std(), sound[1234], sound[20_000]], [0.009458, 0.008849, -0.021461], atol=1e-6)


def test_the_cpu_stands_in_for_a_gpu_that_the_runtime_lacks_and_says_so_once(caplog):
    graph = OnnxGraph(network(), "e.onnx", "auto", RATE)
    assert graph._session_on("cuda:999") is graph._session_on("cuda:999") is graph._session_on("cpu")
    assert caplog.text.count("e.onnx: runs on the CPU and not cuda:999") == 1


class Host(BaseHTTPRequestHandler):
    """Serve a file as Hugging Face or a mirror would. A path with `gone` has none, and one with `wrong` another."""

    def do_HEAD(self):
        content = b"another file" if "wrong" in self.path else b"the file"
        commit = self.path.split("/")[-2].replace("main", "1" * 40)
        self.send_response(404 if "gone" in self.path else 200)
        for header in {"Content-Length": len(content), "ETag": f'"{len(content)}"', "X-Repo-Commit": commit}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.server.fetched.append(self.path)
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


DOWNLOADS = """
import dataclasses, hashlib, json, os
import earwitness as ew
from earwitness.extractors.encoder_files import fetch_published, read_encoder
from earwitness.extractors.published import PUBLISHED
from earwitness.extractors.settings import EncoderSettings

def outcome(function, argument):
    try:
        return function(argument)
    except ew.EarwitnessError as error:
        return str(error)

def fetched(repository, mirror):
    changes = {"file": f"{mirror}.onnx", "revision": "2" * 40, "sha256": hashlib.sha256(b"the file").hexdigest()}
    changes |= {"repository": repository, "mirror": f"{os.environ['HF_ENDPOINT']}/release/{mirror}.onnx"}
    return outcome(lambda entry: fetch_published(entry).read_text(), dataclasses.replace(PUBLISHED["campplus"], **changes))

def read(**settings):
    return outcome(lambda chosen: read_encoder(chosen)[1].revision, EncoderSettings(**settings))

resnet = PUBLISHED["resnet34"]
assert not resnet.mirror  # or this would leave the machine
results = {"hub": [fetched("a/b", "one"), fetched("a/b", "one")], "neither": fetched("a/gone", "wrong")}
results["mirror"] = [fetched("a/gone", "two"), fetched("a/gone", "two"), fetched("a/wrong", "three")]
results |= {"commit": read(source="c/d", file="e.onnx"), "named": read(source="resnet34")}
results["earlier"] = read(source=resnet.repository, file=resnet.file, sha256=resnet.sha256)
results["contrary"] = read(source="resnet34", revision="main")
print(json.dumps(results))
"""


def test_downloads_are_pinned_kept_and_fall_back_on_the_mirror(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.fetched = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "XDG_CACHE_HOME") if name in os.environ}
        variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        variables["HF_HUB_DISABLE_TELEMETRY"] = "1"
        done = subprocess.run([sys.executable, "-c", DOWNLOADS], env=variables, capture_output=True, text=True)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    results, resnet = json.loads(done.stdout), PUBLISHED["resnet34"]
    assert results["hub"] + results["mirror"] == ["the file"] * 5
    assert [server.fetched.count(path) for path in (f"/a/b/resolve/{'2' * 40}/one.onnx", "/release/two.onnx")] == [1, 1]
    assert "/release/one.onnx" not in server.fetched
    assert "a/gone" in results["neither"] and "/release/wrong.onnx be fetched" in results["neither"]
    assert results["commit"] == "1" * 40
    for case in ("named", "earlier"):
        assert (
            f"{hashlib.sha256(b'the file').hexdigest()}, but the encoder is pinned to {resnet.sha256}" in results[case]
        )
    assert {path for path in server.fetched if resnet.file in path} == {
        f"/{resnet.repository}/resolve/{resnet.revision}/{resnet.file}"
    }
    assert f"its revision is {resnet.revision}" in results["contrary"]
