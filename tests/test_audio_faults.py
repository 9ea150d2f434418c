"""Audio is read whole, or the loss is named: unfinished, joined, damaged, multi-track and headerless files."""

import io
import json
import os
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from test_audio import envelope_correlation

import earwitness as ew
from earwitness import Audio
from earwitness.augmentation.voices import RATE
from earwitness.runtime.errors import AudioError, DataError
from earwitness.runtime.progress import captured_notes

CODECS = {
    "ogg": "libopus",
    "webm": "libopus",
    "mp3": "mp3",
    "mp4": "aac",
    "adts": "aac",
    "mpegts": "mp2",
    "flac": "flac",
}


def encoded(container, *tracks, rate=RATE, pause=0, codec=None, **options):
    """Encode mono tracks with FFmpeg. The timestamps jump by `pause` seconds at 2 s."""
    with av.open(file := io.BytesIO(), "w", format=container, options=options) as output:
        streams = [output.add_stream(codec or CODECS[container], rate=rate, layout="mono") for _ in tracks]
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(soxr.resample(samples, RATE, rate)[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
            for packet in stream.encode(frame) + stream.encode(None):
                if packet.pts is not None and packet.pts * packet.time_base >= 2:
                    packet.pts = packet.dts = packet.pts + int(pause / packet.time_base)
                output.mux(packet)
    return file.getvalue()


def written(samples, container="WAV", subtype=None, rate=RATE):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=container)
    return file.getvalue()


def read(source, *span, **options):
    """Read audio that has lost nothing, and so gives no note."""
    with captured_notes() as notes:
        samples = Audio.of(source, *span, **options).read(RATE)
    assert not notes
    return samples


@pytest.fixture(scope="module")
def voice(testing):
    return np.concatenate([recording.audio.read(RATE) for recording in testing[:2]])[: 9 * RATE]


@pytest.fixture(scope="module")
def other_voice(testing):
    return np.concatenate([recording.audio.read(RATE) for recording in testing[-2:]])[::-1][: 9 * RATE].copy()


@pytest.fixture(scope="module")
def clean(voice):
    return {container: encoded(container, voice) for container in CODECS}


@pytest.mark.parametrize("claimed", [0, 32_000])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "ULAW"])
@pytest.mark.parametrize(
    ("container", "marker", "offset", "width", "order", "overhead"),
    [
        ("WAV", b"data", 4, 4, "little", 0),
        ("RF64", b"ds64", 16, 8, "little", 0),
        ("W64", b"data", 16, 8, "little", 24),
        ("AIFF", b"SSND", 4, 4, "big", 8),
        ("CAF", b"data", 4, 8, "big", 4),
        ("AU", b".snd", 8, 4, "big", 0),
    ],
)
def test_a_stale_size_is_read_past(
    tmp_path, voice, container, marker, offset, width, order, overhead, subtype, claimed
):
    whole = written(voice, container, subtype)
    at = whole.index(marker) + offset
    (path := tmp_path / "a").write_bytes(whole[:at] + (claimed + overhead).to_bytes(width, order) + whole[at + width :])
    np.testing.assert_array_equal(read(path), read(whole))
    np.testing.assert_array_equal(read(path, 5, 6), read(whole, 5, 6))


@pytest.mark.parametrize(
    "tail", [b"LIST\x10\x27\0\0" + b"x" * 10_000, b"ID3\4\0\0\0\0\x7f\x7f" + b"x" * 16_383, bytes(512)], ids=len
)
@pytest.mark.parametrize("samples", [1000, 1001])
def test_what_follows_a_finished_wav_is_not_audio(voice, tail, samples):
    assert len(read(written(voice[:samples], subtype="ULAW") + tail)) == samples


@pytest.mark.parametrize("total", [0, RATE])
def test_a_flac_with_no_length_or_too_small_a_one_is_read_whole(tmp_path, voice, total):
    whole = written(voice, "FLAC")
    (path := tmp_path / "a.flac").write_bytes(whole[:22] + total.to_bytes(4, "big") + whole[26:])
    np.testing.assert_array_equal(read(path), read(whole))
    np.testing.assert_array_equal(read(path.read_bytes(), 5, 6), read(whole, 5, 6))


def test_sound_wav_flac_and_ogg_files_do_not_load_ffmpeg(tmp_path, voice):
    for container in ("WAV", "FLAC", "OGG"):
        (tmp_path / container).write_bytes(written(voice, container))
    code = (
        "import sys, earwitness as ew; [ew.Audio(a).read(16000) for a in sys.argv[1:]]; sys.exit('av' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, *tmp_path.iterdir()], check=True)


@pytest.mark.parametrize("second_rate", [RATE, 48_000])
@pytest.mark.parametrize("kind", ["OPUS", "VORBIS", "WAV", "mp3"])
def test_files_joined_end_to_end_are_read_whole(voice, kind, second_rate):
    def part(samples, rate):
        if kind == "mp3":
            return encoded("mp3", samples, rate=rate)
        return written(soxr.resample(samples, RATE, rate), *(["WAV"] if kind == "WAV" else ["OGG", kind]), rate=rate)

    joined = part(voice[: 2 * RATE], RATE) + part(voice[2 * RATE : 4 * RATE], second_rate)
    assert len(read(joined)) / RATE == pytest.approx(4, abs=0.15 if kind == "mp3" else 0)
    if kind != "mp3":
        assert envelope_correlation(read(joined, 1, 3.5), voice[RATE:]) > 0.95


def test_a_large_tag_between_joined_mp3s_is_no_loss(clean, rng):
    tag = b"ID3\4\0\0\0\1\0\0" + rng.bytes(1 << 14)
    assert len(read(clean["mp3"] + tag + clean["mp3"])) / RATE == pytest.approx(18, abs=0.2)


@pytest.mark.parametrize("is_noise", [False, True])
@pytest.mark.parametrize("container", CODECS)
def test_a_hole_is_an_error_and_what_precedes_it_is_read(clean, rng, container, is_noise):
    whole = clean[container]
    third = len(whole) // 3
    damaged = whole[:third] + (rng.bytes(third) if is_noise else bytes(third)) + whole[2 * third :]
    with pytest.raises(AudioError, match=r"is damaged at [23]\.\d s, and .* lost; FILE@0-\d reads"):
        read(damaged)
    np.testing.assert_array_equal(read(damaged, 0, 1.5), read(whole, 0, 1.5))


def test_the_pauses_of_amr_are_no_loss():
    speech, pause = b"\x04" + bytes(12), b"\x44" + bytes(5) + b"\x7c" * 7
    assert len(read(b"#!AMR\n" + (speech * 2 + pause) * 50)) == 10 * RATE


def test_a_lost_first_cluster_is_not_taken_for_a_late_start(clean):
    with pytest.raises(AudioError, match=r"is damaged at 0\.0 s"):
        read(clean["webm"].replace(b"\x1f\x43\xb6\x75", bytes(4), 1))


def test_a_span_after_a_hole_keeps_its_time(clean):
    whole = clean["ogg"]
    damaged = whole[: len(whole) // 3] + b"?" + whole[len(whole) // 3 + 1 :]
    with pytest.raises(AudioError, match="is damaged"):
        read(damaged)
    assert envelope_correlation(read(damaged, 6, 8), read(whole, 6, 8)) > 0.99


@pytest.mark.parametrize("container", ["ogg", "webm", "mp4"])
def test_a_pause_in_the_timestamps_is_silence(voice, container):
    paused = encoded(container, voice[: 5 * RATE], pause=4)
    whole = read(paused)
    assert len(whole) / RATE == pytest.approx(9, abs=0.15)
    assert not whole[3 * RATE + 800 : 5 * RATE].any()
    assert envelope_correlation(read(paused, 7.5, 8.5), whole[round(7.5 * RATE) :]) > 0.95


def test_verdicts_and_check_name_losses(tmp_path, run, clean, voice):
    opus, mp3 = clean["ogg"], clean["mp3"]
    (tmp_path / "hole.opus").write_bytes(opus[:20_000] + bytes(10_000) + opus[30_000:])
    (tmp_path / "click.mp3").write_bytes(mp3[:10_000] + bytes(700) + mp3[10_700:])
    for name, whole in {"mp3": mp3, "opus": opus, "webm": clean["webm"], "wav": written(voice)}.items():
        (tmp_path / f"cut.{name}").write_bytes(whole[: len(whole) * 2 // 3])
    survey = ew.check(tmp_path)
    assert [*survey.unreadable] == ["hole.opus"]
    assert [*survey.incomplete] == ["click.mp3", "cut.mp3", "cut.opus", "cut.wav", "cut.webm"]
    assert not ew.check(tmp_path / "cut.mp3").is_clean
    status, _, error = run("compare", tmp_path / "cut.wav", tmp_path / "hole.opus")
    assert status == 2 and "hole.opus: is damaged at" in error and "cut.wav: is cut short at 6.0 s" in error


@pytest.mark.parametrize("container", ["mp4", "webm", "ogg"])
def test_tracks_with_different_voices_ask_for_a_channel(tmp_path, voice, other_voice, container):
    (path := tmp_path / "call").write_bytes(encoded(container, voice[: 3 * RATE], other_voice[: 4 * RATE]))
    with pytest.raises(AudioError, match=r"tracks carry different voices.*--channel.*track 2 is channel 2"):
        read(path)
    assert Audio(path).layout[1] == 2
    assert envelope_correlation(read(f"{path}:1"), voice) > 0.9
    assert envelope_correlation(ew.read_corpus(path, channel=2)[0].audio.read(RATE), other_voice) > 0.9


def test_of_tracks_with_one_voice_the_first_that_is_not_silent_is_read(voice):
    speech = voice[: 3 * RATE]
    alone = read(encoded("mp4", speech))
    np.testing.assert_array_equal(read(encoded("mp4", 0 * speech, speech, speech / 2)), alone)


@pytest.mark.parametrize(
    ("name", "subtype", "raw"),
    [("a.ulaw", "ULAW", "mulaw-8000"), ("a.alaw", "ALAW", "alaw-8000"), ("a.pcm", "PCM_16", "s16le-16000")],
)
def test_headerless_files_are_read_as_the_message_says(tmp_path, voice, name, subtype, raw):
    rate = int(raw.partition("-")[2])
    (path := tmp_path / name).write_bytes(written(voice, "RAW", subtype, rate))
    with pytest.raises(AudioError, match=f"{name}: is not audio with a header.* FILE@{raw}$"):
        read(path)
    with pytest.raises(DataError, match=f"holds no audio files with headers.*@{raw}$"):
        ew.read_corpus(tmp_path)
    (tmp_path / "b.raw").write_bytes(with_header := written(voice, "WAV", subtype, rate))
    (tmp_path / "all.csv").write_text(f"path\n{name}\nb.raw\n")
    (tmp_path / "rows.csv").write_text(f"path\n{name}@{raw}\n")
    corpus = [r for data in (f"@{raw}", f"/all.csv@{raw}", "/rows.csv") for r in ew.read_corpus(f"{tmp_path}{data}")]
    assert len(corpus) == 5
    for audio in (f"{path}@{raw}", Audio.of(path.read_bytes(), raw=raw), *(recording.audio for recording in corpus)):
        np.testing.assert_array_equal(read(audio), read(with_header))
    np.testing.assert_array_equal(read(f"{path}@{raw}@1-2:1"), read(with_header, 1, 2))


def test_headerless_channels_and_wrong_formats(voice, other_voice):
    call = np.c_[voice, other_voice].astype(">f4").tobytes()
    np.testing.assert_array_equal(read(call, None, None, 2, raw="f32be-16000-2"), other_voice)
    for raw, cause in {"mp3-8000": "with one of mulaw, alaw", "mulaw": "ENCODING-RATE", "mulaw-8": "8 Hz"}.items():
        with pytest.raises(AudioError, match=cause):
            read(call, raw=raw)


def test_files_passed_over_in_a_folder_are_named(tmp_path, clean):
    (folder := tmp_path / "ada").mkdir()
    for name in ("new.qta", "old.m4a", "notes.txt", "call.ulaw", "clip.xyz", ".DS_Store"):
        (folder / name).write_bytes(clean["mp4"])
    with captured_notes() as notes:
        survey = ew.check(tmp_path)
    assert survey.recordings == 2 and not survey.unreadable
    assert survey.passed_over == ["ada/call.ulaw", "ada/clip.xyz", "ada/notes.txt"]
    assert "passed over 3 files not named as audio: ada/call.ulaw, ada/clip.xyz, ada/notes.txt" in notes[0]
    assert f"{tmp_path}@mulaw-8000" in notes[0] and "Files passed over: 3" in str(survey)


def test_an_open_file_is_read_from_its_start(voice):
    soundfile.write(file := io.BytesIO(), voice, RATE, "FLOAT", format="WAV")
    (archive := io.BytesIO(b"prefix" + file.getvalue())).seek(6)
    for position in (0, 4, len(file.getvalue())):
        file.seek(position)
        for source in (file, file, archive, archive, bytearray(file.getvalue())):
            np.testing.assert_array_equal(read(source), voice)
    file.close()
    with pytest.raises(AudioError, match="is closed"):
        read(file)


def test_tensors_that_need_gradients_or_are_bfloat16(voice):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(voice[None], requires_grad=True)
    np.testing.assert_array_equal(read((tensor, RATE)), voice)
    np.testing.assert_allclose(Audio((tensor.bfloat16(), RATE)).read(RATE), voice, rtol=2**-8)


def test_names_with_spans(tmp_path, voice):
    (path := tmp_path / "a.wav").write_bytes(written(voice))
    assert Audio(str(path)) == Audio(path)
    assert Audio(f"{path}@1.5-:1") == Audio(path, 1.5, None, 1)
    for name in ("a.wav@1-2", "me@home-2024"):
        (literal := tmp_path / name).write_bytes(written(voice))
        assert Audio.of(literal) == Audio(literal)
    assert Audio.of(f"{literal}@1-2") == Audio(literal, 1, 2)
    with pytest.raises(DataError, match="only an audio file has spans"):
        ew.read_corpus(f"{tmp_path}@1-2")


def test_spans_and_raw_formats_work_in_every_command(tmp_path, run, voice):
    (tmp_path / "a.pcm").write_bytes(written(voice, "RAW", "PCM_16"))
    (cut := tmp_path / "cut.wav").write_bytes(written(voice[2 * RATE : 5 * RATE]))
    results = []
    for name in (f"{tmp_path}/a.pcm@s16le-16000@2-5", cut):
        out = tmp_path / str(len(results))
        assert run("embed", name, "--out", f"{out}.npz")[0] == run("features", name, "--out", f"{out}.ark")[0] == 0
        features = ew.read_corpus(f"{out}.ark")[0].audio.source.read()[0]
        vectors, hours = ew.read_embeddings(f"{out}.npz").vectors, json.loads(run("check", name, "--json")[1])["hours"]
        results.append([features, vectors, hours, run("detect", name)[1].removeprefix(os.fspath(name)).split()])
    np.testing.assert_equal(*results)
    verdict = json.loads(run("compare", cut, f"{tmp_path}/a.pcm@s16le-16000@6-8.5:1", "--json")[1])
    assert verdict["spans"] == [
        {"start": None, "end": None, "channel": None, "raw": None},
        {"start": 6, "end": 8.5, "channel": 1, "raw": "s16le-16000"},
    ]


@pytest.fixture(scope="module")
def small_files(voice):
    files = [written(voice[:6000], container) for container in ("WAV", "RF64", "W64", "AIFF", "CAF", "FLAC", "OGG")]
    return files + [encoded(container, voice[:6000]) for container in ("ogg", "webm", "mp3", "mp4")]


@settings(max_examples=200)
@given(st.data())
def test_any_damage_gives_samples_or_an_audio_error(small_files, data):
    content = data.draw(st.integers(0, len(small_files) - 1).map(small_files.__getitem__)) * data.draw(
        st.integers(1, 2)
    )
    at = data.draw(st.integers(0, 120) | st.integers(0, len(content)))
    patch = data.draw(st.binary(max_size=8))
    content = content[:at] + patch + content[at + data.draw(st.sampled_from([len(patch), 500, len(content)])) :]
    try:
        assert np.isfinite(Audio(content).head(RATE, 5)).all()
    except AudioError as error:
        assert str(error).startswith("audio in memory: ")
