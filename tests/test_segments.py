"""The time axis: frames that keep their times, segments cut from a recording, and the detector's timeline."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import earwitness as ew
from earwitness.augmentation.attacks import vocoded
from earwitness.augmentation.voices import RATE
from earwitness.extractors.statistics import Statistics
from earwitness.features.frames import Frames
from earwitness.features.segments import Segment
from earwitness.spoofing.excitation_features import ExcitationAnalyser
from earwitness.spoofing.joint import mixture_llr

FRONT_END, EXCITATION = ew.FrontEnd(), ExcitationAnalyser(RATE)
SPOKEN = [(2, 5), (8, 10)]  # seconds, in a recording of twelve

# Times are whole milliseconds, so that the naive selections below can compare integers.
spans = st.lists(st.integers(-500, 12_500), min_size=2, max_size=2).map(sorted)


@pytest.fixture(scope="module")
def samples(speech):
    samples = np.random.default_rng(0).normal(0, 1e-4, 12 * RATE).astype(np.float32)
    for start, end in SPOKEN:
        samples[start * RATE : end * RATE] += speech[RATE:][: (end - start) * RATE]
    return samples


@pytest.fixture(scope="module")
def whole(samples):
    return Segment.of(ew.Audio((samples, RATE)), FRONT_END, [EXCITATION])


def milliseconds(frames):
    """Return the time at which each frame of the grid starts."""
    return np.round(1000 * (frames.start + np.arange(len(frames.kept)) * frames.frame_seconds))


def cut(segment, span):
    return segment.between(span[0] / 1000, span[1] / 1000)


def assert_selected(segment, whole, start, end):
    """Check that a segment has just those frames of the whole that start from `start` ms and before `end`."""
    for analyser, frames in whole.frames.items():
        found, inside = segment.frames[analyser], (start <= (times := milliseconds(frames))) & (times < end)
        np.testing.assert_array_equal(found.values, frames.values[inside[frames.kept]])
        np.testing.assert_array_equal(found.kept, frames.kept[inside])
        np.testing.assert_array_equal(found.speech, frames.speech[inside])
        np.testing.assert_array_equal(milliseconds(found), times[inside])


@pytest.mark.parametrize("analyser", [FRONT_END, EXCITATION], ids=["cepstra", "excitation"])
def test_speech_is_found_at_the_times_where_it_was_placed(whole, analyser):
    frames = whole.frames[analyser]
    times = milliseconds(frames) / 1000
    near = [(times > start - 0.1) & (times < end + 0.05) for start, end in SPOKEN]
    assert not frames.speech[~np.any(near, axis=0)].any()
    assert min(frames.speech[inside].mean() for inside in near) > 0.6
    assert (frames.start, frames.end) == pytest.approx((0, 12), abs=0.1)
    assert frames.span_of(slice(None)) == pytest.approx((2, 10), abs=0.2)
    assert len(frames) == frames.speech.sum()


def test_frames_that_are_all_kept_still_say_which_are_speech(whole):
    every = ew.FrontEnd(detect_speech=False).frames(whole.audio)
    assert every.kept.all() and len(every) == len(whole.speech.kept)
    np.testing.assert_array_equal(every.speech, whole.speech.speech)
    np.testing.assert_array_equal(every.values[every.speech], whole.speech.values)


def test_joined_frames_follow_one_another_in_time(whole):
    joined, length = Frames.joined([whole.speech, whole.speech]), whole.speech.end
    assert joined.span_of(slice(len(whole.speech), None)) == pytest.approx(
        np.add(whole.speech.span_of(slice(None)), length)
    )
    np.testing.assert_array_equal(joined.between(length, 2 * length).values, whole.speech.values)


@given(spans)
def test_a_cut_equals_a_naive_selection_by_time(whole, span):
    assert_selected(segment := cut(whole, span), whole, *span)
    assert segment.seconds == pytest.approx(segment.speech.speech.sum() / 100)


@given(spans, spans)
def test_a_cut_of_a_cut_is_the_cut_of_their_overlap(whole, outer, inner):
    assert_selected(cut(cut(whole, outer), inner), whole, max(outer[0], inner[0]), min(outer[1], inner[1]))


@pytest.mark.parametrize("offset", [0, 1])
@given(st.lists(st.tuples(st.integers(-500, 3000), st.integers(4000, 12_500)), min_size=1, max_size=3))
def test_the_audio_of_a_cut_is_that_of_its_frames(samples, offset, cuts):
    """Times count from the start of the recording, which may itself be a span of a file."""
    segment = Segment.of(ew.Audio((samples, RATE), offset or None), FRONT_END)
    for span in cuts:
        segment = cut(segment, span)
    first, stop = (round((offset + time) * RATE) for time in (segment.speech.start, segment.speech.end))
    np.testing.assert_array_equal(segment.audio.read(RATE), samples[first:stop])


def test_windows_and_whole_recordings_are_embedded_by_one_call(system, testing):
    one, other = (testing[at].audio.read(RATE) for at in (0, 4))
    audio, extractor = ew.Audio((np.r_[one, other], RATE)), system.model.extractors[0]
    conversation, turns = Segment.of(audio, extractor.front_end), [(0, 6000), (6000, 12_000)]
    vectors = extractor.embed([conversation, *(cut(conversation, turn) for turn in turns)]).vectors
    np.testing.assert_allclose(vectors[0], system.embed({"whole": audio}).vectors[0], atol=1e-4)

    frames = conversation.speech
    times = milliseconds(frames)[frames.kept]
    selected = [extractor.front_end.normalise(frames.values[(start <= times) & (times < end)]) for start, end in turns]
    expected = extractor.subspace.posterior(Statistics.of(selected, extractor.ubm, extractor.pruning)).means
    np.testing.assert_allclose(vectors[1:], expected, atol=1e-4)

    distances = np.linalg.norm(vectors[1:, None] - system.embed(testing).vectors, axis=2)
    assert distances.argmin(axis=1).tolist() == [0, 4]


def test_the_timeline_points_at_a_vocoded_stretch_and_pools_to_the_recordings_score(guarded, testing, rng):
    parts = [recording.audio.read(RATE) for recording in testing[:4]]
    start, end = np.cumsum([len(part) for part in parts])[[1, 2]] / RATE
    parts[2] = vocoded(parts[2], RATE, rng)
    audio, detector = ew.Audio((np.concatenate(parts), RATE)), guarded.model.detector
    segment = Segment.of(audio, guarded.recipe.features, detector.countermeasure.analysers)
    spans, llrs = detector.timeline(segment)

    assert (np.diff(spans.ravel()) >= -1e-9).all()
    assert (spans[0, 0], spans[-1, 1]) == pytest.approx((0, 24), abs=0.5)
    vocoded_share = np.diff(spans.clip(start, end)).ravel() / np.diff(spans).ravel()
    assert vocoded_share[llrs.argmin()] > 0.9
    assert llrs[vocoded_share > 0.9].max() < 0 < llrs[vocoded_share == 0].min()

    scores = detector.countermeasure.score(detector.countermeasure.windows(segment), None)
    pooled = detector.calibrate(detector.countermeasure.pool(scores)[None], np.array([segment.seconds]))
    partial = detector.partial_llr(scores, np.array([w.seconds for w in detector.countermeasure.windows(segment)]))
    np.testing.assert_allclose(guarded.detect({"spliced": audio}).values, mixture_llr(pooled, partial, 0.5), atol=1e-5)
