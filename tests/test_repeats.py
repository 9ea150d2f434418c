"""Repeated audio is no evidence: shared prompts, loops and re-encoded recordings, in every command."""

import io
import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import soundfile
import soxr

import earwitness as ew
from earwitness.augmentation.voices import RATE
from earwitness.features.frames import analyse_together
from earwitness.features.hashes import Hasher
from earwitness.features.repeats import have_shared_audio, looped_frames, runs, shared_frames
from earwitness.model.recipe import recipe_names
from earwitness.runtime.errors import ModelError

LENIENT = ew.Costs(0.1)  # forty simulated voices cannot support ratios much above the default threshold
SAME_RECORDING = "inconclusive", "the same recording"


def coded(samples, rate, container, subtype):
    file = io.BytesIO()
    soundfile.write(file, soxr.resample(samples, RATE, rate), rate, subtype, format=container)
    return file.getvalue()


def mixed(samples, background, snr_db):
    return samples + background[: len(samples)] * samples.std() / background.std() * 10 ** (-snr_db / 20)


CHANGES = {
    "nothing": lambda x: (x, RATE),
    "mp3": lambda x: coded(x, RATE, "MP3", "MPEG_LAYER_III"),
    "opus": lambda x: coded(x, RATE, "OGG", "OPUS"),
    "g711": lambda x: coded(x, 8000, "WAV", "ULAW"),
    "resampled": lambda x: (soxr.resample(x, RATE, 44_100), 44_100),
    "gain": lambda x: (-0.05 * x, RATE),
    "trimmed by half a hop": lambda x: (x[8160:-5000], RATE),
    "delayed": lambda x: (np.pad(x, (12_345, 0)), RATE),
    "noise": lambda x: (mixed(x, np.random.default_rng(0).standard_normal(len(x)), 20), RATE),
}


def hashes_of(samples, rate=RATE, block=None):
    samples, hasher = np.asarray(samples, np.float32), Hasher(rate)
    blocks = np.split(samples, range(block, len(samples), block)) if block else [samples]
    return hasher.select(analyse_together(iter(blocks), [hasher])[0]).values[:, 0]


def random_hashes(rng, count):
    return rng.integers(1 << 32, size=count, dtype=np.uint32) | 1


def outcome(verdict):
    return verdict.decision, verdict.reason


@pytest.fixture(scope="module")
def clips(testing):
    """Six seconds from each of four sessions of twelve voices."""
    return np.array([recording.audio.read(RATE) for recording in testing]).reshape(12, 4, -1)


@pytest.fixture(scope="module")
def wary(system):
    return ew.System(replace(system.model, recipe=ew.load_recipe(system.recipe, {"decision.repeats": True})))


@pytest.fixture(scope="module")
def prompted(clips):
    """Return a function that puts the same 12 s of another voice before a clip."""
    return lambda samples, cut=0: (np.r_[clips[11, 0, cut:], clips[11, 1], samples], RATE)


def test_hashes_do_not_depend_on_blocks_or_gain(speech):
    whole = hashes_of(speech)
    for other in (hashes_of(speech, block=777), hashes_of(speech * 0.01)):
        assert np.bitwise_count(other ^ whole).mean() < 0.01


def test_hashes_are_as_stored_files_have_them():
    t = np.arange(RATE // 4) / RATE
    chirps = sum(np.sin(2 * np.pi * k * (110 * t + 150 * t**2)) for k in range(1, 14)) * (1.2 + np.sin(40 * t))
    pinned = np.array([0, 0, 0xF3D834B5, 0xBE99D13B, 0xAE2D8F7A, 0x602CDD5C, 0x48903F67, 0x93F377E5, 0, 0], np.uint32)
    assert np.bitwise_count(hashes_of(chirps) ^ pinned).sum() <= 1  # a projection may round to either side of 0


@pytest.mark.parametrize("rate", [8000, 11_025, 44_100])
def test_a_shared_stretch_is_placed_at_any_sample_rate(clips, rate):
    first, second = np.r_[clips[0, 0], clips[1, 0, : 2 * RATE]], np.r_[clips[2, 0, 99:], clips[1, 0]]
    hashes = [hashes_of(soxr.resample(samples, RATE, rate), rate) for samples in (second, first)]
    np.testing.assert_allclose(runs(shared_frames(*hashes)) * Hasher(rate).frame_seconds, [[6, 8]], atol=0.25)


def test_recordings_of_one_voice_share_nothing(clips):
    hashes = [hashes_of(clip) for clip in clips.reshape(48, -1)]
    references, tests = np.indices((48, 48)).reshape(2, -1)
    shares = have_shared_audio(hashes, [hashes[test] for test in tests], references)
    np.testing.assert_array_equal(shares, references == tests)
    assert not any(looped_frames(recording).any() for recording in hashes)


def test_one_background_under_different_speech_is_no_repeat(clips):
    t = np.arange(clips.shape[2]) / RATE
    pitches = 220 * 2 ** (np.random.default_rng(0).integers(12, size=24)[(4 * t).astype(int)] / 12)
    music = sum(np.sin(2 * np.pi * k * pitches * t) / k for k in range(1, 9)) * np.exp(-6 * (t % 0.25))
    for background in (music, sum(clip / clip.std() for clip in clips[4:, 0])):
        for voice in clips[:4]:
            assert not shared_frames(*(hashes_of(mixed(clip, background, 5)) for clip in voice[:2])).any()


def test_a_repeat_is_found_three_hours_later_and_followed_through_damage(rng):
    hashes = random_hashes(rng, 540_000)
    hashes[530_000:533_000] = hashes[1000:4000]
    hashes[530_200:533_000] ^= 0x10842108  # five errors in every frame, so none of these is a seed
    np.testing.assert_allclose(runs(looped_frames(hashes)), [[530_000, 533_000]], atol=2)


def test_a_batch_gives_what_its_trials_give_alone(rng):
    references, tests = [random_hashes(rng, n) for n in (0, 5, 300, 9000)], []
    for reference in references:
        for frames in (0, 8, 9, 200):
            tests.append(np.r_[np.zeros(70, np.uint32), reference[:frames], np.zeros(3, np.uint32)])
    reference_of = np.arange(4).repeat(4)
    alone = [shared_frames(test, references[at]).any() for test, at in zip(tests, reference_of, strict=True)]
    assert have_shared_audio(references, tests, reference_of).tolist() == alone
    assert alone == [False] * 8 + [False, False, True, True] * 2


def test_only_default_and_its_descendants_look_for_repeats():
    chosen = [name for name in recipe_names() if ew.load_recipe(name).decision.repeats]
    assert chosen == ["callable", "default", "neural", "neural-ivector"]


@pytest.mark.parametrize("length", [RATE, RATE + 157])
def test_a_loop_counts_once(wary, system, clips, length):
    once, looped = (clips[0, 1, :length], RATE), (np.tile(clips[0, 1, :length], 10), RATE)
    seconds = wary.embed({"once": once, "looped": looped}).seconds
    assert seconds[1] == pytest.approx(seconds[0], abs=0.2)
    assert system.embed({"looped": looped}).seconds[0] > 8 * seconds[0]

    verdict = system.compare((clips[0, 0], RATE), looped, costs=LENIENT)
    assert not verdict and verdict.test_seconds == pytest.approx(seconds[1])
    assert [(repeat.side, repeat.kind) for repeat in verdict.repeats] == [("test", "looped")]
    assert verdict.repeated_seconds == pytest.approx(9 * seconds[0], rel=0.1)
    assert "looped" in str(verdict)
    assert ew.Voiceprints(system=system).enroll("ann", looped, (clips[0, 0], RATE), force=True).speech_seconds < 7.2


def test_the_countermeasure_counts_a_loop_once(guarded, clips):
    once = clips[0, 1, : 2 * RATE]
    llrs = guarded.detect({"once": (once, RATE), "looped": (np.tile(once, 10), RATE)}).values
    assert llrs[1] == pytest.approx(llrs[0], abs=1)


@pytest.mark.parametrize("change", CHANGES)
def test_a_recording_is_no_evidence_for_itself(system, clips, change):
    voiceprints, changed = ew.Voiceprints(system=system), CHANGES[change](clips[0, 0])
    voiceprints.enroll("ann", (clips[0, 1], RATE), (clips[0, 0], RATE), force=True)
    voiceprints.enroll("bob", (clips[1, 0], RATE))
    for verdict in (
        system.compare((clips[0, 0], RATE), changed, costs=LENIENT),
        voiceprints.verify("ann", changed, costs=LENIENT),
        identified := voiceprints.identify(changed, costs=LENIENT),
    ):
        assert outcome(verdict) == SAME_RECORDING
        assert verdict.llr == verdict.speaker_llr == 0 and verdict.repeated_seconds > 4
    assert identified.name is None and all(candidate.speaker_llr <= 0 for candidate in identified.candidates)


def test_compare_leaves_a_prompt_out_of_both_sides(system, clips, prompted):
    for test in (clips[0, 1], clips[2, 1]):
        plain = system.compare((clips[0, 0], RATE), (test, RATE), costs=LENIENT)
        verdict = system.compare(prompted(clips[0, 0]), prompted(test, cut=111), costs=LENIENT)
        assert (plain.repeats, plain.repeated_seconds, "repeated" in str(plain)) == ((), 0, False)
        assert verdict.decision == plain.decision and verdict.llr == pytest.approx(plain.llr, abs=1.5)
        assert 5 < verdict.test_seconds < 6.2 and 5 < verdict.enrolment_seconds < 6.2
        assert [(r.side, r.kind) for r in verdict.repeats] == [("enrolment", "shared"), ("test", "shared")]
        np.testing.assert_allclose([(r.start, r.end) for r in verdict.repeats], [(0, 12)] * 2, atol=0.3)
        assert "repeated audio" in str(verdict)
        assert json.loads(json.dumps(verdict.as_dict()))["repeats"][1]["side"] == "test"


def test_a_prompt_in_every_voiceprint_accepts_no_impostor(system, clips, prompted):
    voiceprints, impostor = ew.Voiceprints(system=system), prompted(clips[9, 0], cut=111)
    for voice in range(8):
        voiceprints.enroll(f"voice{voice}", prompted(clips[voice, 0]))
    assert system.score({"a": prompted(clips[1, 0]), "b": impostor}, [("a", "b")]).values[0] > LENIENT.threshold
    for verdict in (
        voiceprints.verify("voice1", impostor, costs=LENIENT),
        voiceprints.identify(impostor, costs=LENIENT),
    ):
        assert not verdict and verdict.test_seconds < 6.2 and verdict.repeats[0].kind == "shared"


def test_a_stored_test_that_shares_audio_gets_no_evidence_in_favour(wary, clips, prompted):
    table = wary.embed({"a": prompted(clips[0, 0]), "b": prompted(clips[0, 1]), "c": (clips[0, 1], RATE)})
    voiceprints = ew.Voiceprints(system=wary)
    voiceprints.enroll_embeddings(table["a"])
    for verdict in (
        wary.compare(table["a"], table["b"], costs=LENIENT),
        wary.compare(prompted(clips[0, 0]), table["b"], costs=ew.Costs(0.999)),
        voiceprints.verify("a", table["b"], costs=LENIENT),
    ):
        assert not verdict and verdict.llr <= 0 and verdict.speaker_llr <= 0
    assert outcome(verdict) == ("inconclusive", "shared audio, which cannot be taken out of a stored embedding")
    assert outcome(wary.compare(table["b"], table["c"])) == SAME_RECORDING


def test_hashes_survive_export_and_go_with_their_speaker(system, clips, tmp_path):
    first, second = (ew.Voiceprints(tmp_path / name, system) for name in "ab")
    first.enroll("ann", (clips[0, 0], RATE))
    first.export(tmp_path / "ann.voiceprints")
    second.import_(tmp_path / "ann.voiceprints")
    second.enroll("ann", system.embed({"no hashes": (clips[0, 1], RATE)}), force=True)
    assert outcome(second.verify("ann", (clips[0, 0], RATE))) == SAME_RECORDING

    with closing(sqlite3.connect(first.path)) as connection:
        (blob,) = connection.execute("SELECT hashes FROM recordings").fetchone()
    assert len(blob) <= 6 * 200
    first.forget("ann")
    assert blob[400:440] not in first.path.read_bytes()


def finding_all_audio_familiar(system):
    calibration = system.model.calibration
    calibration = replace(calibration, quality_range=replace(calibration.quality_range, precisions=np.zeros(3)))
    return ew.System(replace(system.model, calibration=calibration))


@pytest.mark.parametrize("stored_as", [None, "e.npz", "e.parquet"])
def test_score_caps_the_trials_that_share_audio(wary, system, clips, prompted, stored_as, tmp_path, caplog):
    wary, system = finding_all_audio_familiar(wary), finding_all_audio_familiar(system)  # two voices in a file are not
    data = {"prompted": prompted(clips[0, 0]), "plain": (clips[0, 1], RATE), "silence": (np.zeros(RATE), RATE)}
    data |= {"fresh": (clips[0, 2], RATE), "other": prompted(clips[2, 0], 111), "mp3": CHANGES["mp3"](clips[0, 1])}
    data["again"] = prompted(clips[0, 1], 333)
    enrolment = {"both": ["prompted", "silence", "again"], "one": ["plain"]}
    trials = [(model, test) for test in ("fresh", "other", "mp3", "silence") for model in enrolment]
    unchecked = system.score(data, trials, enrolment).values
    if stored_as:
        wary.embed(data).save(data := tmp_path / stored_as)
    shares = np.array([0, 0, 1, 0, 0, 1, 0, 0], bool)
    assert unchecked[2] > 3 and unchecked[4] < 0 < unchecked[5] and unchecked[1] > 0
    np.testing.assert_allclose(wary.score(data, trials, enrolment).values, np.where(shares, 0, unchecked), atol=1e-3)
    assert "2 of the trials score at most 0, since their two sides share audio" in caplog.text
    if stored_as:
        bare = ew.read_embeddings(data).replace(hashes=None)
        np.testing.assert_allclose(wary.score(bare, trials, enrolment).values, unchecked, atol=1e-3)


def test_score_checks_many_batches_of_trials(wary, system, testing, rng):
    table = wary.embed(testing)
    hashes = [random_hashes(rng, 3000) for _ in range(len(table))]
    for row in range(0, len(table), 3):
        hashes[row][row : row + 50] = hashes[0][:50]
    models, tests = rng.permutation(np.indices((48, 48)).reshape(2, -1), axis=1)
    trials = list(zip(table.ids[models].tolist(), table.ids[tests].tolist(), strict=True))
    unchecked, shares = system.score(table, trials).values, (models == tests) | (models % 3 + tests % 3 == 0)
    expected = np.where(shares, np.minimum(unchecked, 0), unchecked)
    np.testing.assert_array_equal(wary.score(table.replace(hashes=hashes), trials).values, expected)


@pytest.mark.parametrize("name", ["e.npz", "e.parquet"])
@pytest.mark.parametrize("lengths", [(3, 0, 5), (2, 2, 2), (0, 0, 0)])
def test_hashes_of_any_lengths_are_stored(rng, tmp_path, name, lengths):
    hashes = [random_hashes(rng, length) for length in lengths]
    ew.Embeddings(list("abc"), np.eye(3), hashes=hashes).save(tmp_path / name)
    table = ew.read_embeddings(tmp_path / name)
    assert [row.tolist() for row in table.hashes] == [row.tolist() for row in hashes]
    joined = ew.Embeddings.joined([ew.Embeddings(["d"], np.ones((1, 3))), table["c"]])
    assert [row.tolist() for row in joined.hashes] == [[], hashes[2].tolist()]


def test_damaged_hashes_are_refused(tmp_path):
    columns, hashes = {"ids": ["a", "b"], "embeddings": np.eye(2)}, np.arange(4, dtype=np.uint32)
    for arrays in (
        {"hashes": hashes},
        {"hashes": hashes, "hash_counts": [1, 2]},
        {"hashes": hashes, "hash_counts": [5, -1]},
        {"hashes": hashes, "hash_counts": [4]},
        {"hashes": hashes / 2, "hash_counts": [2, 2]},
        {"hashes": hashes.reshape(2, 2), "hash_counts": [1, 1]},
    ):
        np.savez(tmp_path / "e.npz", **columns, **arrays)
        with pytest.raises(ModelError, match="hash"):
            ew.read_embeddings(tmp_path / "e.npz")
    pl.DataFrame(columns | {"hashes": [[1], [-1]]}).write_parquet(tmp_path / "e.parquet")
    with pytest.raises(ModelError, match=r"e\.parquet"):
        ew.read_embeddings(tmp_path / "e.parquet")
