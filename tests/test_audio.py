import io

import av
import numpy as np
import pytest
import soundfile
import soxr

from earwitness import Audio
from earwitness.augmentation.voices import RATE
from earwitness.runtime.errors import AudioError


def encode(path, samples, codec, rate=RATE, container=None):
    with av.open(str(path), "w", format=container) as file:
        stream = file.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(soxr.resample(samples, RATE, rate)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return path


def envelope_correlation(a, b, step=400):
    """Return the correlation of two loudness contours, which lossy codecs preserve."""
    length = min(len(a), len(b)) // step * step
    return np.corrcoef([x[:length].reshape(-1, step).std(axis=1) for x in (a, b)])[0, 1]


@pytest.mark.parametrize(
    ("container", "subtype", "tolerance"),
    [
        ("WAV", "PCM_16", 1e-4),
        ("WAV", "PCM_U8", 1e-2),
        ("WAVEX", "PCM_24", 1e-6),
        ("WAV", "FLOAT", 0),
        ("WAV", "ULAW", 0.04),
        ("WAV", "ALAW", 0.04),
        ("FLAC", "PCM_16", 1e-4),
        ("NIST", "PCM_16", 1e-4),
        ("NIST", "ULAW", 0.04),
    ],
)
@pytest.mark.parametrize("name", ["a.WAV", "a.raw", "a.mp3"])
def test_formats_are_told_by_content_and_spans_are_exact(tmp_path, speech, container, subtype, tolerance, name):
    soundfile.write(tmp_path / name, speech, RATE, subtype, format=container)
    np.testing.assert_allclose(Audio(tmp_path / name).read(RATE), speech, atol=tolerance)
    np.testing.assert_allclose(Audio(tmp_path / name, 1.5, 2.25).read(RATE), speech[24000:36000], atol=tolerance)


@pytest.mark.parametrize(
    ("container", "subtype"), [("WAV", "GSM610"), ("MP3", None), ("OGG", "OPUS"), ("OGG", "VORBIS")]
)
def test_lossy_formats_of_libsndfile(tmp_path, speech, container, subtype):
    soundfile.write(tmp_path / "a", speech, RATE, subtype, format=container)
    assert envelope_correlation(Audio(tmp_path / "a").read(RATE), speech) > 0.95
    assert envelope_correlation(Audio(tmp_path / "a", 3, 5).read(RATE), speech[3 * RATE :]) > 0.95


@pytest.mark.parametrize(
    ("name", "codec", "rate"), [("a.m4a", "aac", 44_100), ("a.webm", "libopus", 48_000), ("a.mp3", "mp3", 44_100)]
)
@pytest.mark.parametrize("start", [1, 9])
def test_formats_of_ffmpeg_and_spans_within_them(tmp_path, speech, name, codec, rate, start):
    samples = np.r_[speech, speech[::-1]]
    path = encode(tmp_path / name, samples, codec, rate)
    assert envelope_correlation(Audio(path).read(RATE), samples) > 0.95
    span = Audio(path, start, start + 2).read(RATE)
    assert len(span) == 2 * RATE
    assert envelope_correlation(span, samples[start * RATE :]) > 0.95


def test_mp3s_joined_end_to_end_are_read_whole(tmp_path, speech):
    assert len(Audio(encode(tmp_path / "a.mp3", speech, "mp3").read_bytes() * 2).read(RATE)) >= 2 * len(speech)


@pytest.mark.parametrize("rate", [44_100, 48_000])
def test_other_rates_are_resampled(rate):
    tone = lambda rate: np.sin(2 * np.pi * 440 * np.arange(rate) / rate)  # noqa: E731
    np.testing.assert_allclose(Audio.of((tone(rate), rate)).read(RATE)[500:-500], tone(RATE)[500:-500], atol=1e-3)


def test_bytes_open_files_and_arrays_of_every_shape(speech):
    soundfile.write(file := io.BytesIO(), speech, RATE, "FLOAT", format="WAV")
    file.seek(0)
    arrays = (speech[None], speech[:, None], np.c_[speech, speech], np.array([speech, speech]), np.c_[speech, -speech])
    for source in (file, file.getvalue(), ((speech * 32768).astype(np.int16), RATE), *((a, RATE) for a in arrays)):
        np.testing.assert_allclose(Audio.of(source).read(RATE), speech, atol=1e-4)


def test_one_voice_on_unequal_channels_is_mixed(speech, rng):
    hiss = rng.normal(0, 0.002, len(speech))
    for other in (0.3 * np.roll(speech, 25) + hiss, hiss, np.zeros_like(speech)):
        assert envelope_correlation(Audio.of((np.c_[other, speech], RATE)).read(RATE), speech) > 0.95


def test_a_call_asks_for_its_channel(tmp_path, testing):
    one, other = (testing[at].audio.read(RATE) for at in (0, -1))
    call = np.c_[np.r_[one, 0.02 * other], np.r_[0.02 * one, other]]
    soundfile.write(tmp_path / "call.wav", call, RATE, "FLOAT")
    with pytest.raises(AudioError, match=r"call\.wav: its channels carry different voices.*--channel"):
        Audio(tmp_path / "call.wav").read(RATE)
    np.testing.assert_array_equal(Audio(tmp_path / "call.wav", channel=2).read(RATE), call[:, 1])


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"RIFF\x10\0\0\0WAVEjunk",
        b"just some text\n" * 100,
        b"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\nother.wav\n#EXT-X-ENDLIST\n",
        b"ffconcat version 1.0\nfile other.wav\n",
    ],
    ids=["empty", "header", "text", "playlist", "script"],
)
@pytest.mark.parametrize("name", ["bad.wav", "bad.m3u8", "bad.gsm"])
def test_what_is_not_audio_is_refused_and_opens_nothing_else(tmp_path, monkeypatch, speech, content, name):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", speech, RATE)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(AudioError, match=f"{name}: is not audio"):
        Audio(tmp_path / name).read(RATE)


def test_mu_law_shorten_names_the_tool(tmp_path):
    header = (
        "NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i 800\nsample_rate -i 8000\nsample_n_bytes -i 1\n"
        "sample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n"
    )
    (tmp_path / "a.sph").write_bytes(header.encode().ljust(1024) + b"ajkg\2" + bytes(300))
    with pytest.raises(AudioError, match="sph2pipe"):
        Audio(tmp_path / "a.sph").read(RATE)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.wav"], "missing.wav: no such file"),
        (["https://example.invalid/a.wav"], "is a URL"),
        ([np.zeros(100)], r"\(samples, rate\)"),
        ([(np.full(100, np.nan), RATE)], "NaN"),
        ([(np.zeros(100, np.int64), RATE)], "full scale"),
        ([(np.zeros((2, 3, 4)), RATE)], "two dimensions"),
        ([(np.zeros(100), 16)], "rate of 16 Hz"),
        ([(np.zeros((100, 50)), RATE)], "50 channels"),
        ([(np.zeros(RATE), RATE), None, None, 2], "no channel 2"),
        ([(np.zeros(RATE), RATE), 2, 3], "starts after"),
        ([(np.zeros(RATE), RATE), 0, 3], "ends at 1.00 s"),
        ([(np.zeros(RATE), RATE), 0.5, 0.2], "end after its start"),
    ],
)
def test_bad_requests_name_their_cause(arguments, cause):
    with pytest.raises(AudioError, match=cause):
        Audio.of(*arguments).read(RATE)


def test_tags_that_are_not_utf_8_do_not_matter(tmp_path, speech):
    clean = encode(tmp_path / "a.m4a", speech, "aac").read_bytes()
    assert b"Lavf" in clean and b"SoundHandler" in clean
    tagged = clean.replace(b"Lavf", b"\xe9\xffvf").replace(b"SoundHandler", b"S\xf6undH\xe4ndler")
    np.testing.assert_array_equal(Audio(tagged).read(RATE), Audio(clean).read(RATE))
