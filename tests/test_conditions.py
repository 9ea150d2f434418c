"""Uncertainty and calibration that know the conditions, and speech activity in the front end."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import SMALL
from scipy.special import logsumexp

import earwitness as ew
from earwitness.augmentation.channels import resampled
from earwitness.augmentation.voices import RATE, simulate
from earwitness.backend.calibration import LabelledScores, end_weights
from earwitness.backend.condition_calibration import Conditions, train_calibration
from earwitness.backend.degradation import train_degradation_model
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.quality import SCALARS, QualityRange, pooled_quality, trial_quality
from earwitness.backend.scoring import Pairs
from earwitness.features.segments import Segment


def quality_rows(rng, seconds, coordinates):
    """The fit falls with duration by a known trend, and the other measures are standard normal."""
    terms = np.column_stack([1 / (seconds + 1), 1 / (seconds + 4)])
    measures = rng.standard_normal((len(seconds), 3)) * [2, 1, 1]
    measures[:, 0] += -90 + 10 * terms[:, 0]
    return np.column_stack([terms, measures, coordinates])


def shared_condition_trials(rng, count):
    """Sharing a condition adds 4 cₑ·cₜ to a score, whose true ratio is otherwise 4 · score − 8."""
    seconds, is_target = rng.uniform(3, 30, (2, count)), rng.random(count) < 0.3
    coordinates = rng.uniform(0, 1, (count, 1))
    models, tests = (Conditions(side, quality_rows(rng, side, coordinates), np.zeros(count, bool)) for side in seconds)
    clean, pairs = rng.normal(4 * is_target), Pairs(np.arange(count), np.arange(count))
    scores = clean + 4 * coordinates[:, 0] ** 2
    trials = LabelledScores(scores, is_target, *seconds, None, trial_quality(models.quality, tests.quality, pairs))
    return trials, pairs, models, tests, 4 * clean - 8


def test_calibration_recovers_what_a_shared_condition_adds(rng):
    training, (trials, pairs, models, tests, truth) = (shared_condition_trials(rng, 40_000) for _ in range(2))
    aware, blind = (train_calibration(training[0], 0.5, by_condition) for by_condition in (True, False))
    llrs, blind_llrs = (calibration(trials.scores, pairs, models, tests)[0] for calibration in (aware, blind))
    middle = np.abs(truth) < 4
    assert np.abs(llrs - truth)[middle].mean() < 0.5 < 1.2 < np.abs(blind_llrs - truth)[middle].mean()
    worst = ~trials.is_target & (models.quality[:, -1] > 0.9)
    assert np.mean(llrs[worst] > np.log(99)) < 0.003 < 0.01 < np.mean(blind_llrs[worst] > np.log(99))


def test_calibration_equals_its_equation(rng):
    trials, _, models, tests, _ = shared_condition_trials(rng, 3000)
    calibration = train_calibration(trials, 0.5, by_condition=True)
    tests.quality[0, 2] -= 9  # beyond the familiar range
    pairs, scores = Pairs.every(4, 5), rng.normal(3, 3, 20)
    llrs, is_unfamiliar = calibration(scores, pairs, models, tests)

    base, weights = calibration.calibrator, calibration.weights
    (rare_target, rare_impostor), expected = base.outliers, []
    for score, model, test in zip(scores, *pairs, strict=True):
        (p,), (q,) = (
            end_weights(models.seconds[[model]], base.spans[0]),
            end_weights(tests.seconds[[test]], base.spans[1]),
        )
        ((enrolled,), (known,)), ((tested,), (familiar,)) = map(
            calibration.quality_range, (models.quality[[model]], tests.quality[[test]])
        )
        z = p @ base.slopes @ q * np.exp(weights.gains @ (enrolled + tested)) * score + p @ base.offsets @ q
        z += np.r_[p, enrolled] @ weights.couplings @ np.r_[q, tested]
        z += weights.similarity @ [1, p[1] * q[1]] * (models.quality[model, SCALARS:] @ tests.quality[test, SCALARS:])
        bounded = logsumexp([0, z], b=[rare_target, 1 - rare_target]) - logsumexp(
            [0, z], b=[1 - rare_impostor, rare_impostor]
        )
        expected.append(bounded * known * familiar)
    np.testing.assert_allclose(llrs, expected, atol=1e-9)
    assert not is_unfamiliar[pairs.tests > 0].any()
    assert base.bounds == pytest.approx(
        base(np.array([-1e3, 1e3]), Pairs.every(1, 2), np.ones(1), np.ones(2)), abs=1e-6
    )


def test_familiarity_falls_beyond_the_range_and_ignores_what_is_unknown(rng):
    seconds = rng.uniform(1, 30, 5000)
    quality = quality_rows(rng, seconds, np.empty((5000, 0)))
    fitted = QualityRange.of(quality)
    np.testing.assert_allclose(fitted.precisions, [0.5, 1, 1], rtol=0.05)
    probes = np.tile([1 / 11, 1 / 14, -90 + 10 / 11, 0, 0], (4, 1))
    probes[:, 2] += [0, -2 * (3.5 + 1), 2 * (3.5 + 3), np.nan]
    measures, familiarity = fitted(probes)
    np.testing.assert_allclose(familiarity, [1, np.exp(-1), 0, 1], atol=0.15)
    np.testing.assert_allclose(measures[:, 0], [0, -3.5, 3.5, 0], atol=0.1)
    quality[0, 2], quality[:, 4] = np.nan, 0
    assert (QualityRange.of(quality).precisions > 0).tolist() == [False, True, False]


def test_an_enrolments_quality_is_weighted_by_speech():
    pooled = pooled_quality(np.array([[1.0], [4.0], [7.0]]), np.array([2.0, 1.0, 5.0]), np.array([0, 0, 2]), 3)
    assert pooled[:, 0].tolist() == [2, 0, 7]


def test_the_degradation_model_predicts_errors_of_known_size(rng):
    """Conditions move embeddings along two directions, by a random amount."""
    count, size = 2000, 40

    def drawn():
        clean = rng.standard_normal((count, size)) * np.r_[0.2, 0.2, np.ones(size - 2)]
        shifts = np.pad(rng.standard_normal((count, 2)) * rng.uniform(0, 2, (count, 1)), [(0, 0), (0, size - 2)])
        return clean, clean + shifts

    examples = TrainingExamples.of(np.vstack(drawn()), np.arange(2 * count) % count, np.full(2 * count, 5.0))
    examples = replace(examples, groups=np.arange(2 * count) % count, is_augmented=np.arange(2 * count) >= count)
    model = train_degradation_model(examples, np.zeros(size), np.eye(size), weight=1)
    clean, degraded = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in drawn())
    errors, predicted = ((degraded - clean) ** 2).sum(axis=1), model(degraded, np.full(count, 5.0))[0]
    assert np.corrcoef(errors, predicted)[0, 1] > 0.95
    assert predicted.mean() == pytest.approx(errors.mean(), rel=0.1)
    assert model(clean, np.full(count, 5.0))[0].mean() < 0.1 * errors.mean()
    assert train_degradation_model(examples[~examples.is_augmented], np.zeros(size), np.eye(size), 1) is None


def test_a_model_says_little_of_a_line_that_it_never_saw(system, testing):
    """`system` trained on wide-band speech alone, so any two narrow-band recordings sound alike to it."""
    line = [(resampled(recording.audio.read(RATE), RATE, 8000), 8000) for recording in testing[:12:4]]
    for verdict in (system.compare(line[0], line[2]), system.compare(testing[1].audio, line[0])):
        assert (verdict.decision, verdict.reason) == (
            "inconclusive",
            "audio unlike any that this model was calibrated on",
        )
        assert abs(verdict.llr) < 1
    assert system.compare(testing[0].audio, testing[1].audio).llr > 2


def test_too_few_speakers_give_raw_scores_and_say_so(training, caplog):
    system = ew.train(training[:45], recipe="baseline", settings=SMALL)
    assert "too few to calibrate on" in caplog.text
    assert "Not calibrated: its scores are raw" in system.describe()
    with pytest.raises(ew.EarwitnessError, match="has no calibration"):
        system.compare(training[50].audio, training[60].audio)


def test_calibrate_and_info_say_when_the_bound_is_too_low_to_accept(system, testing, protocol, caplog):
    trials, enrolment = protocol
    calibrated = system.calibrate(testing, trials, enrolment)
    high = calibrated.model.calibration.calibrator.bounds[1]
    assert high == pytest.approx(np.log(12 * 5 + 2), abs=0.1)  # each of 12 speakers meets 5 others
    for text in (caplog.text, calibrated.describe()):
        assert f"and {high:+.1f}" in text and "it can never accept" in text and "22 speakers or more" in text


def test_held_out_corpora_calibrate_and_never_reach_the_extractor(training):
    held_out = simulate(14, sessions=2, files=1, seconds=4, seed=7)
    reversed_audio = [replace(r, audio=ew.Audio((r.audio.read(RATE)[::-1].copy(), RATE))) for r in held_out]
    settings = SMALL | {"calibration.conditions": 6}
    first, second = (
        ew.train(training, recipe="baseline", settings=settings, held_out=[c]) for c in (held_out, reversed_audio)
    )
    assert first.provenance.extractor == second.provenance.extractor
    assert first.fingerprint != second.fingerprint
    assert first.model.calibration.weights is not None


def test_music_is_cut_out_of_a_recording_and_the_speech_is_kept(speech):
    times = np.arange(3 * RATE) / RATE
    pitches = 220 * 2 ** (np.repeat([0, 4, 7, 12, 7, 4] * 2, RATE // 4) / 12)
    tune = sum(np.sin(2 * np.pi * harmonic * pitches * times) / harmonic for harmonic in range(1, 6))
    tune = (tune * np.exp(-6 * (times % 0.25)) * speech.std()).astype(np.float32)
    front_end = ew.FrontEnd(speech_detector="network")
    alone, after = (Segment.of(ew.Audio((samples, RATE)), front_end) for samples in (speech, np.r_[tune, speech]))
    assert after.speech.span_of(slice(1))[0] > 2.8
    assert after.seconds == pytest.approx(alone.seconds, rel=0.1) and alone.seconds > 4
    assert not Segment.of(ew.Audio((tune, RATE)), front_end).seconds
    assert Segment.of(ew.Audio((tune, RATE)), ew.FrontEnd()).seconds > 1

    confirmed = ew.FrontEnd(speech_detector="confirmed-energy")
    assert np.array_equal(confirmed((speech, RATE)), ew.FrontEnd()((speech, RATE)))
    assert not len(confirmed((tune, RATE)))
