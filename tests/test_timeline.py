"""`detect --timeline` says where the signs of synthesis lie, in the file's own time."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import soundfile
from released.observations import AUDIO, FOLDER, load_model

import earwitness as ew

RATE, MODEL = 16_000, FOLDER / "models/default.safetensors"


@dataclass(frozen=True, eq=False)
class Marked:
    """A detector whose windows are 1.5 s of speech, every 0.5 s. It gives −8 to those that hold a click, else +1."""

    countermeasure: object
    sum_scale: float = 1

    def arrays(self):
        return {}

    def timeline(self, segment):
        speech = segment.speech
        spans = np.array([speech.span_of(slice(first, first + 150)) for first in range(0, len(speech) - 100, 50)])
        clicks = np.flatnonzero(segment.audio.read(RATE) > 0.99) / RATE
        return spans, np.where(((spans[:, :1] <= clicks) & (clicks < spans[:, 1:])).any(axis=1), -8.0, 1.0)

    def llrs(self, segments, embeddings, seconds):
        return np.array([self.timeline(segment)[1].min() / 2 for segment in segments])


@pytest.fixture(scope="module")
def marked():
    model = load_model("default").model
    recipe = ew.load_recipe(model.recipe, {"decision.synthetic_below": -3, "decision.repeats": True})
    return ew.System(replace(model, recipe=recipe, detector=Marked(model.detector.countermeasure)))


def joined(*names, clicks=()):
    samples = np.concatenate([soundfile.read(AUDIO[name], dtype="float32")[0] for name in names]).clip(-0.9, 0.9)
    samples[[round(time * RATE) for time in clicks]] = 1
    return samples, RATE


def assert_around(stretches, times):
    assert len(stretches) == len(times)
    for stretch, time in zip(stretches, times, strict=True):
        assert time - 3 < stretch.start <= time < stretch.end < time + 3 and stretch.llr == -8


def test_suspect_windows_are_merged_and_a_span_keeps_the_files_time(marked):
    audio = joined("ann1", "eve1", clicks=(3, 12))
    whole, span = marked.timeline(audio), marked.timeline(ew.Audio.of(audio, start=7, end=15))
    assert (whole.llr, whole.conclusion) == (marked.detect(audio).values[0], "likely synthetic")
    assert sum(window.llr < 0 for window in whole.windows) > 4
    assert_around(whole.suspect, [3, 12])
    assert_around(span.suspect, [12])
    assert 7 <= span.windows[0].start < 8 and 14 < span.windows[-1].end <= 15.01
    clean = marked.timeline(joined("ann1"))
    assert (clean.conclusion, clean.suspect) == ("no sign of synthesis", ())


def test_times_are_right_after_a_loop_was_left_out(marked):
    found = marked.timeline(joined("ann1", "ann1", "eve1", clicks=[20]))
    assert found.speech_seconds < 16.5
    assert not [window for window in found.windows if 9 < window.start < 15]
    assert_around(found.suspect, [20])


def test_a_verdict_that_finds_synthesis_says_where(marked, tmp_path):
    store, faked = ew.Voiceprints(tmp_path / "store", marked), joined("ann3", clicks=[4])
    store.enroll("ann", AUDIO["ann1"])
    for verdict in (marked.compare(AUDIO["ann1"], faked), store.verify("ann", faked), store.identify(faked)):
        assert verdict.reason == "likely synthetic"
        assert_around(verdict.suspect, [4])
        assert f"suspect: {verdict.suspect[0]}" in str(verdict)
        assert json.loads(json.dumps(verdict.as_dict()))["suspect"] == [vars(verdict.suspect[0])]
    assert store.verify("ann", AUDIO["ann3"]).suspect == ()


def test_two_hours_fit_a_terminal_and_the_worst_window_is_shown():
    llrs = np.where(np.arange(7200) % 50, 1.0, -4.0)
    llrs[4000] = -90
    windows = tuple(ew.Stretch(at, at + 1.96, llr) for at, llr in enumerate(llrs))
    suspect = tuple(window for window in windows if window.llr < -3)
    text = str(ew.Detection(-9, "likely synthetic", -3, 7000, suspect, windows, ""))
    assert len(text.splitlines()) < 60 and max(map(len, text.splitlines())) <= 100
    assert "the 20 lowest of 144" in text and "1:06:40.0 to 1:06:42.0" in text and text.count("-90.0") == 2


def test_the_commands(run, tmp_path):
    soundfile.write(path := tmp_path / "call.wav", *joined("ann1", "spoof"))
    found = json.loads(run("detect", f"{path}@2-", "--timeline", "--json", "--model", MODEL)[1])
    (plain,) = json.loads(run("detect", f"{path}@2-", "--json", "--model", MODEL)[1])
    assert (plain["llr"], plain["conclusion"]) == (pytest.approx(found["llr"]), found["conclusion"])
    assert found["windows"][0]["start"] >= 2 and min(found["windows"], key=lambda window: window["llr"])["end"] > 10
    assert run("detect", path, "--timeline", "--model", MODEL)[1] == f"{ew.load(MODEL).timeline(path)}\n"
    assert "--timeline" in run("detect", path, "--model", MODEL)[2]

    for arguments, kind, cause in (
        ([FOLDER / "embeddings/default.npz"], "default", "needs the audio"),
        ([path], "gmm-detector", "has no timeline"),
        ([path], "svm-sum", "has no timeline"),
        ([path], "baseline", "has no spoof detector"),
        ([AUDIO["silence"]], "default", "no speech"),
        ([tmp_path], "default", "one audio file"),
        ([path, "--out", tmp_path / "scores"], "default", "does not go with"),
    ):
        status, _, error = run("detect", *arguments, "--timeline", "--model", FOLDER / f"models/{kind}.safetensors")
        assert status == 2 and cause in error
