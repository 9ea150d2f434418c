import io
import shutil
import struct
import sys

import kaldi_native_io as kio
import numpy as np
import pytest
import soundfile
from conftest import SMALL
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import earwitness as ew
from earwitness.augmentation.voices import RATE
from earwitness.data.kaldi.archives import entries_of, write_archive
from earwitness.data.kaldi.matrices import encoded, read_array
from earwitness.runtime.errors import AudioError, FormatError, ListError, ModelError


def read_all(path):
    return {key: entry.read() for key, entry in entries_of(path)}


@given(arrays(np.float32, array_shapes(max_dims=2, max_side=12), elements=st.floats(-1e6, 1e6, width=32)))
def test_arrays_read_back_as_they_were_written(array):
    for encoding in ("binary", "text"):
        np.testing.assert_array_equal(read_array(io.BytesIO(encoded(array, encoding))).astype(np.float32), array)
    error = np.abs(read_array(io.BytesIO(encoded(array, "compressed"))) - array).max()
    assert error <= (np.ptp(array) or 1) / 100 + 1e-6 * np.abs(array).max()


@pytest.mark.parametrize("encoding", ["binary", "text", "compressed"])
def test_kaldis_code_reads_what_we_write(tmp_path, rng, encoding):
    matrices = {"007": rng.normal(0, 3, (50, 4)), "é": rng.normal(5, 1, (3, 2)), "flat": np.ones((20, 3))}
    write_archive(tmp_path / "m.scp", matrices.items(), encoding)
    write_archive(tmp_path / "v.ark", [(key, matrix[0]) for key, matrix in matrices.items()], encoding)
    ours = read_all(tmp_path / "m.scp")
    for source in (f"ark:{tmp_path}/m.ark", f"scp:{tmp_path}/m.scp"):
        for key, theirs in kio.SequentialFloatMatrixReader(source):
            np.testing.assert_allclose(theirs, matrices[key], atol=0.1 if encoding == "compressed" else 1e-5)
            np.testing.assert_allclose(theirs, ours[key], atol=1e-5)
    vectors = {key: vector.copy() for key, vector in kio.SequentialFloatVectorReader(f"ark:{tmp_path}/v.ark")}
    assert list(vectors) == list(matrices)
    np.testing.assert_allclose(vectors["007"], matrices["007"][0], atol=1e-5)


@pytest.mark.parametrize("kind", ["float", "double", "text", "kSpeechFeature", "kTwoByteAuto", "kOneByteAuto"])
def test_we_read_what_kaldis_code_writes(tmp_path, rng, kind):
    matrix = rng.normal(0, 3, (30, 5)).astype(np.float64 if kind == "double" else np.float32)
    writer = {"float": kio.FloatMatrixWriter, "text": kio.FloatMatrixWriter, "double": kio.DoubleMatrixWriter}
    method = [] if kind in writer else [getattr(kio.CompressionMethod, kind)]
    with writer.get(kind, kio.CompressedMatrixWriter)(
        f"ark,{'t,' * (kind == 'text')}scp:{tmp_path}/a.ark,{tmp_path}/a.scp"
    ) as file:
        for key in "ab":
            file.write(key, matrix, *method)
    theirs = {key: matrix.copy() for key, matrix in kio.SequentialFloatMatrixReader(f"ark:{tmp_path}/a.ark")}
    for name in ("a.ark", "a.scp"):
        np.testing.assert_allclose(list(read_all(tmp_path / name).values()), list(theirs.values()), atol=1e-5)
    (tmp_path / "part.scp").write_text(f"a {(tmp_path / 'a.scp').read_text().split()[1]}[2:4,1:2]\nb a.ark:2[:,0:0]")
    parts = read_all(tmp_path / "part.scp")
    np.testing.assert_allclose(parts["a"], theirs["a"][2:5, 1:3], atol=1e-5)
    assert parts["b"].shape == (30, 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a \0BFM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 2**31 - 1), "the limit is"),
        (b"a \0BFV " + struct.pack("<bi", 4, 2**29), "claims 536,870,912 values, but is cut short"),
        (b"a \0BFV " + struct.pack("<bi", 4, -1), "claims -1"),
        (b"a \0BCM " + struct.pack("<ffii", 0, 1, 5, 2**27), "cut short"),
        (b"a [ 1 2", "cut short"),
        (b"a [ 1 x ]", "not a number"),
        (b"RIFF\xff\xfe", "not a Kaldi archive"),
        (b"", "is empty"),
    ],
)
def test_bad_archives_are_refused_by_name(tmp_path, content, cause):
    (tmp_path / "x.ark").write_bytes(content)
    with pytest.raises(FormatError, match=rf"x\.ark.*{cause}"):
        ew.train(tmp_path / "x.ark")


def test_a_data_directory(tmp_path, monkeypatch, speech):
    (data := tmp_path / "recipe/data/train").mkdir(parents=True)
    soundfile.write(tmp_path / "recipe/my call.sph", np.c_[0 * speech, speech], RATE, format="NIST")
    soundfile.write(tmp_path / "recipe/b.flac", speech, RATE)
    (data / "wav.scp").write_text("\ufeffcall /opt/sph2pipe -f wav -p -c 2 'my call.sph' |\r\n\r\n007\tb.flac\r\n")
    (data / "segments").write_text("u1 call 0.5 2.5\nu2 007 3 -1\n")
    (data / "utt2spk").write_text("u1 s\nu2 s\n")
    (data / "spk2gender").write_text("s f\n")
    monkeypatch.setattr("subprocess.run", None)
    first, second = ew.read_corpus(data)
    assert (first.id, first.speaker, first.session, first.gender, second.session) == ("u1", "s", "call", "f", "007")
    np.testing.assert_allclose(first.audio.read(RATE), speech[8000:40_000], atol=1e-4)
    np.testing.assert_allclose(second.audio.read(RATE), speech[48_000:], atol=1e-4)
    for line, cause in (
        ("u1 lost 0 1", "'lost' is not in wav.scp"),
        ("u1 call 2 1", "end after"),
        ("u1 call 1", "expected"),
    ):
        (data / "segments").write_text(line)
        with pytest.raises(ListError, match=f"segments, line 1: .*{cause}"):
            ew.read_corpus(data)


@pytest.mark.parametrize(
    ("command", "span"),
    [
        ("flac -cds /x |", (None, None, None)),
        ("flac -c -d --silent /x|", (None, None, None)),
        ("sph2pipe -f wav -c 1 -t 1.5:4 /x |", (1.5, 4, 1)),
        ("sox /x -t wav - |", (None, None, None)),
        ("sox -t sph /x -r 16000 -b 16 -t wav - remix 2 |", (None, None, 2)),
        ("ffmpeg -v 8 -i /x -f wav -acodec pcm_s16le -|", (None, None, None)),
    ],
)
def test_commands_that_only_decode_are_read_as_files(tmp_path, command, span):
    (tmp_path / "wav.scp").write_text(f"a {command}")
    audio = ew.read_corpus(tmp_path)[0].audio
    assert (str(audio.source), audio.start, audio.end, audio.channel) == ("/x", *span)


@pytest.mark.parametrize(
    "command",
    [
        "touch made |",
        "sox x -t wav - speed 0.9 |",
        "sox x -r 8000 -t wav - |",
        "flac -cds x | touch made |",
        "cat x; touch made |",
        "cat $(touch made) |",
        "cat `touch made` |",
        "cat 'x |",
    ],
)
def test_no_other_command_runs_unless_allowed(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for name in ("wav.scp", "feats.scp"):
        (tmp_path / name).write_text(f"a {command}")
        with pytest.raises(ListError, match="line 1"):
            ew.read_corpus(name)
    assert not (tmp_path / "made").exists()


def test_allowed_commands_run_with_no_shell(run, files, tmp_path, monkeypatch, testing, system):
    monkeypatch.chdir(tmp_path)
    shutil.copy(files / "eval" / testing[0].id, "$HOME *.wav")
    echo = f"{sys.executable} -c 'import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())'"
    (tmp_path / "wav.scp").write_text(f"a cat '$HOME *.wav' | {echo} |\n")
    command = ["embed", ".", "--model", files / "model.safetensors", "--out", "e.npz"]
    assert "--allow-commands" in run(*command)[2]
    assert run(*command, "--allow-commands")[0] == 0
    np.testing.assert_allclose(ew.read_embeddings("e.npz").vectors, system.embed("$HOME *.wav").vectors, atol=1e-4)
    for line, cause in (
        ("false |", "failed with status 1"),
        ("no-such-program |", "cannot be run"),
        ("cat a > b |", "needs a shell"),
    ):
        (tmp_path / "wav.scp").write_text(f"a {line}\n")
        assert cause in run(*command, "--allow-commands")[2]


@pytest.mark.parametrize("out", ["feats.scp", ""], ids=["kaldi", "htk"])
def test_stored_features_train_and_score_as_their_audio_does(run, files, tmp_path, training, protocol, system, out):
    for part in ("train", "eval"):
        (tmp_path / part).mkdir()
        assert (
            run("features", files / part, "--out", tmp_path / part / out, "--set", "features.normalisation=none")[0]
            == 0
        )
    (tmp_path / "train/utt2spk").write_text("".join(f"{recording.id} {recording.speaker}\n" for recording in training))
    stored = ew.train(tmp_path / "train", recipe="baseline", settings=SMALL | {"features.deltas": 0})
    stored.save(tmp_path / "model")
    scores = [
        model.score(data, *protocol, calibrated=False).values
        for model, data in ((ew.load(tmp_path / "model"), tmp_path / "eval"), (system, files / "eval"))
    ]
    assert np.corrcoef(scores)[0, 1] > (0.85 if out else 0.99)  # with no sessions, training takes them in another order
    with pytest.raises(AudioError, match="holds features, but this model takes audio"):
        system.embed(tmp_path / "eval")
    with pytest.raises(AudioError, match="is not stored features"):
        stored.embed(files / "eval")


def test_kaldis_speech_decisions_are_used(tmp_path, rng):
    frames = rng.standard_normal((40, 3))
    write_archive(tmp_path / "feats.scp", [("a", frames)])
    write_archive(tmp_path / "vad.scp", [("a", np.arange(40) % 2)])
    front_end = ew.FrontEnd(kind="stored", columns=3, deltas=0, normalisation="none")
    np.testing.assert_allclose(front_end(ew.read_corpus(tmp_path)[0].audio), frames[1::2], atol=1e-6)


def kaldi_score(plda, enrolled, count, test):
    """TransformIvector and LogLikelihoodRatio, as plda.h describes them."""
    mean, transform, psi = plda

    def transformed(vector, n):
        u = transform @ (vector - mean)
        return u * np.sqrt(len(u) / np.sum(u**2 / (psi + 1 / n)))

    def log_density(x, centre, variance):
        return -np.sum(np.log(variance) + (x - centre) ** 2 / variance) / 2

    u, t = transformed(enrolled, count), transformed(test, 1)
    return log_density(t, count * psi / (count * psi + 1) * u, 1 + psi / (count * psi + 1)) - log_density(t, 0, 1 + psi)


@pytest.mark.parametrize(("encoding", "steps"), [("binary", False), ("text", True)])
def test_an_imported_plda_scores_as_kaldi_does(run, tmp_path, monkeypatch, rng, encoding, steps):
    monkeypatch.chdir(tmp_path)
    plda = [
        array.astype(np.float32)
        for array in (rng.normal(0, 0.3, 4), rng.standard_normal((4, 4)), np.array([9, 2, 0.1, 0]))
    ]
    mean, lda, vectors = (
        rng.standard_normal(shape).astype(np.float32) for shape in (6, (4, 7), (3, 6 if steps else 4))
    )
    body = b"".join(encoded(array, encoding).removeprefix(b"\0B") for array in plda)
    (tmp_path / "plda").write_bytes(b"\0B" * (encoding == "binary") + b"<Plda> " + body + b"</Plda> ")
    for name, array in (("mean.vec", mean), ("transform.mat", lda)):
        (tmp_path / name).write_bytes(encoded(array, encoding))
    write_archive("xvector.scp", zip("abt", vectors, strict=True), encoding)
    assert (
        run("import-plda", "plda", "--out", "model", *["--mean", "mean.vec", "--transform", "transform.mat"] * steps)[0]
        == 0
    )

    def prepared(vector):
        if not steps:
            return vector
        projected = lda @ np.r_[vector - mean, 1]
        return 2 * projected / np.linalg.norm(projected)

    scores = ew.load("model").score("xvector.scp", [("one", "t"), ("two", "t")], {"one": ["a"], "two": ["a", "b"]})
    expected = [
        kaldi_score(plda, prepared(vectors[:n].mean(axis=0, dtype=float)), n, prepared(vectors[2])) for n in (1, 2)
    ]
    np.testing.assert_allclose(scores.values, expected, atol=1e-5)
    with pytest.raises(FormatError, match="not a Kaldi PLDA model"):
        ew.import_plda("mean.vec")
    with pytest.raises(ModelError, match="does not lead from"):
        ew.import_plda("plda", mean="mean.vec")


@pytest.mark.parametrize("name", ["e.parquet", "e.ark", "e.scp"])
def test_embeddings_convert_and_score_alike(run, tmp_path, system, testing, protocol, name):
    embeddings = system.embed(testing, covariances=True)
    embeddings.save(tmp_path / "e.npz")
    assert run("convert", tmp_path / "e.npz", "--out", tmp_path / name)[0] == 0
    back = ew.read_embeddings(tmp_path / name)
    for field in (
        "ids",
        "vectors",
        *(("seconds", "speakers", "covariances", "narrow", "extractor") * ("parquet" in name)),
    ):
        np.testing.assert_array_equal(getattr(back, field), getattr(embeddings, field))
    raw = [system.score(data, *protocol, calibrated=False).values for data in (tmp_path / name, embeddings)]
    np.testing.assert_allclose(*raw, atol=1e-5)


def test_an_id_with_a_blank_cannot_go_in_an_archive(tmp_path):
    with pytest.raises(FormatError, match="has a blank"):
        ew.Embeddings(["a b"], np.ones((1, 2))).save(tmp_path / "e.scp")
    assert not list(tmp_path.iterdir())
