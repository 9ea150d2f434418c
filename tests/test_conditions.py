"""Uncertainty and calibration that know the conditions, and speech activity in the front end."""

from dataclasses import replace
from math import exp, log

import numpy as np
import pytest
from conftest import SMALL

import earwitness as ew
from earwitness.augmentation.channels import resampled
from earwitness.augmentation.voices import RATE, simulate
from earwitness.backend.calibration import Calibrator, LabelledScores
from earwitness.backend.condition_calibration import ConditionCalibration, Conditions, train_calibration
from earwitness.backend.condition_network import train_condition_network
from earwitness.backend.degradation import train_degradation_model
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.perceptron import Perceptron, train_perceptron
from earwitness.backend.quality import Quality, QualityRange
from earwitness.backend.scoring import Pairs
from earwitness.backend.training import BackendSettings, train_backend
from earwitness.features.segments import Segment


def random_quality(rng, seconds, coordinates):
    """The fit falls with duration by a known trend, and the other measures are standard normal."""
    measures = rng.standard_normal((3, len(seconds))) * np.c_[[2, 1, 1]]
    measures[0] += -90 + 10 / (seconds + 1)
    return Quality.of(seconds, measures, np.hsplit(coordinates, 2))


def random_conditions(rng, count, size=20):
    seconds = rng.uniform(1, 40, count)
    return Conditions(seconds, random_quality(rng, seconds, rng.standard_normal((count, size))), np.zeros(count, bool))


def random_network(rng):
    """Return a network that adds a little of every other input to the score."""
    hidden = np.hstack([np.eye(13, 1), -np.eye(13, 1), rng.standard_normal((13, 8)) * np.c_[[0, *[1] * 12]]])
    biases, output = np.r_[0, 0, rng.standard_normal(8)], np.r_[1, -1, rng.normal(0, 0.6, 8)]
    return Perceptron(hidden, biases, output[:, None], np.array([0.3]))


def shared_condition_trials(rng, count, effect=4, speakers=80):
    """Sharing a condition c adds `effect` · c² to a score, whose true ratio is otherwise 4 · score − 8."""
    seconds, is_target = rng.uniform(3, 30, (2, count)), rng.random(count) < 0.3
    coordinates = np.pad(rng.uniform(0, 1, (count, 1)), [(0, 0), (0, 3)])
    models, tests = (
        Conditions(side, random_quality(rng, side, coordinates), np.zeros(count, bool)) for side in seconds
    )
    clean, pairs = rng.normal(4 * is_target), Pairs(np.arange(count), np.arange(count))
    enrolled = rng.integers(speakers, size=count)
    tested = (enrolled + ~is_target * rng.integers(1, speakers, count)) % speakers
    scores, quality = clean + effect * coordinates[:, 0] ** 2, models.quality.of_trials(tests.quality, pairs)
    trials = LabelledScores(scores, is_target, *seconds, enrolled << 31 | tested, quality, np.zeros(count, int))
    return trials, pairs, models, tests, 4 * clean - 8


def test_calibration_recovers_what_a_shared_condition_adds(rng):
    training, (trials, pairs, models, tests, truth) = (shared_condition_trials(rng, 40_000) for _ in range(2))
    aware, blind = (train_calibration(training[0], 0.5, by_condition) for by_condition in (True, False))
    assert aware.network and not blind.network
    llrs, blind_llrs = (calibration(trials.scores, pairs, models, tests)[0] for calibration in (aware, blind))
    middle = np.abs(truth) < 4
    assert np.abs(llrs - truth)[middle].mean() < 0.5 < 1.2 < np.abs(blind_llrs - truth)[middle].mean()
    worst = ~trials.is_target & (models.quality.views[0][:, 0] > 0.9)
    assert np.mean(llrs[worst] > np.log(99)) < 0.003
    # Sound ratios pass 9 for at most one impostor in 9.
    assert np.mean(llrs[worst] > np.log(9)) < 0.02 < 1 / 9 < np.mean(blind_llrs[worst] > np.log(9))


@pytest.mark.parametrize("options", [{"effect": 0}, {"speakers": 2}], ids=["no effect", "two speakers"])
def test_there_is_no_network_unless_it_helps_on_new_speakers(rng, options):
    trials = shared_condition_trials(rng, 3000, **options)[0]
    aware, blind = (train_calibration(trials, 0.5, by_condition) for by_condition in (True, False))
    assert aware.network is None
    np.testing.assert_equal(aware.arrays(), blind.arrays())


def test_the_calibrators_scores_come_from_networks_that_never_met_the_speakers(rng):
    """The inputs name the enrolled speaker and nothing else, and half of the speakers give mostly targets."""
    enrolled = rng.integers(40, size=12_000)
    is_target = rng.random(len(enrolled)) < np.where(enrolled % 2, 0.9, 0.1)
    speakers = np.column_stack([enrolled, (enrolled + ~is_target * rng.integers(1, 40, len(enrolled))) % 40])
    inputs = np.eye(40, dtype=np.float32)[enrolled]
    network, rows, scores = train_condition_network(inputs, is_target, np.ones(len(inputs)), speakers)

    def separation(scores):
        return scores[enrolled[rows] % 2 == 1].mean() - scores[enrolled[rows] % 2 == 0].mean()

    assert np.isin(np.flatnonzero(is_target), rows).all()
    assert abs(separation(scores)) < 0.5 < 2.5 < separation(network(inputs[rows])[:, 0])


def naive_llr(calibration, score, models, model, tests, test):
    """Return one trial's ratio and familiarity, by the equations in the docstrings."""
    calibrator, fitted, network = calibration.calibrator, calibration.quality_range, calibration.network
    inputs, places, familiarity = [score], [], 1
    for side, row, (shortest, longest) in zip((models, tests), (model, test), calibrator.spans, strict=True):
        seconds = side.seconds[row]
        inputs += (terms := [1 / (seconds + 1), 1 / (seconds + 4)])
        for at, measure in enumerate(side.quality.scalars[row, 2:]):
            standard = 0 if np.isnan(measure) else (measure - fitted.trend[:, at] @ [*terms, 1]) * fitted.precisions[at]
            inputs.append(min(max(standard, fitted.limits[0, at]), fitted.limits[1, at]))
            familiarity *= exp(-((standard - inputs[-1]) ** 2))
        familiarity *= min(calibration.narrow_band_share / 0.05, 1) if side.is_narrow_band[row] else 1
        place = (1 / (shortest + 4) - 1 / (seconds + 4)) / (1 / (shortest + 4) - 1 / (longest + 4))
        places.append(np.clip([1 - place, place], 0, 1))
    inputs += [a[model] @ b[test] for a, b in zip(models.quality.views, tests.quality.views, strict=True)]
    if network:
        units = zip(network.hidden.T, network.biases, network.output[:, 0], strict=True)
        score = sum(max(0, weights @ inputs + bias) * output for weights, bias, output in units) + network.offsets[0]
    ratio = exp(places[0] @ (calibrator.slopes * score + calibrator.offsets) @ places[1])
    epsilon, delta = calibrator.outliers
    return familiarity * (log(epsilon + (1 - epsilon) * ratio) - log(1 - delta + delta * ratio)), familiarity


@pytest.mark.parametrize("has_network", [True, False])
def test_calibration_equals_its_equations(rng, has_network):
    corners, spans = (rng.uniform(0.5, 1.5, (2, 2)), rng.standard_normal((2, 2))), np.array([[3.0, 30], [2, 20]])
    calibrator = Calibrator(*corners, spans, np.array([0.01, 0.001]))
    familiar = QualityRange.of(random_conditions(rng, 2000).quality.scalars)
    calibration = ConditionCalibration(calibrator, familiar, random_network(rng) if has_network else None, 0.03)
    models, tests = random_conditions(rng, 60), random_conditions(rng, 75)  # more trials than one block holds
    models.quality.scalars[:8, 3], tests.quality.scalars[:8, 4] = np.linspace(3, 6, 8), np.linspace(-6, -3, 8)
    tests.quality.scalars[8, 2], tests.is_narrow_band[20:30] = np.nan, True
    pairs = Pairs.every(60, 75).take(rng.permutation(4500)[:4400])
    scores = rng.normal(1, 4, 4400)

    llrs, is_unfamiliar = calibration(scores, pairs, models, tests)
    expected, familiarity = np.transpose(
        [naive_llr(calibration, score, models, m, tests, t) for score, m, t in zip(scores, *pairs, strict=True)]
    )
    np.testing.assert_allclose(llrs, expected, atol=1e-4)
    np.testing.assert_array_equal(is_unfamiliar, familiarity < 0.5)
    assert 0.1 < is_unfamiliar.mean() < 0.3
    assert calibrator.bounds == pytest.approx(
        calibrator(np.array([-1e3, 1e3]), Pairs.every(1, 2), np.ones(1), np.ones(2)), abs=1e-6
    )


def test_familiarity_falls_beyond_the_range_and_ignores_what_is_unknown(rng):
    seconds = rng.uniform(1, 30, 5000)
    quality = random_quality(rng, seconds, np.empty((5000, 0))).scalars
    fitted = QualityRange.of(quality)
    np.testing.assert_allclose(fitted.precisions, [0.5, 1, 1], rtol=0.05)
    probes = np.tile([1 / 11, 1 / 14, -90 + 10 / 11, 0, 0], (4, 1))
    probes[:, 2] += [0, -2 * (3.5 + 1), 2 * (3.5 + 3), np.nan]
    measures, familiarity = fitted(probes)
    np.testing.assert_allclose(familiarity, [1, np.exp(-1), 0, 1], atol=0.15)
    np.testing.assert_allclose(measures[:, 2], [0, -3.5, 3.5, 0], atol=0.1)
    quality[0, 2], quality[:, 4] = np.nan, 0
    assert (QualityRange.of(quality).precisions > 0).tolist() == [False, True, False]


@pytest.mark.parametrize("model_index", [[2, 0, 3, 2, 0, 2], [4, 0, 3, 1, 6, 5]], ids=["several each", "one each"])
def test_an_enrolments_quality_is_its_recordings_mean_by_seconds_of_speech(rng, model_index):
    (seconds, quality, _), model_index = random_conditions(rng, 6), np.array(model_index)
    pooled = quality.pooled(seconds, model_index, 8)
    for model in range(8):
        scalars, views = np.zeros(5), np.zeros((2, 10))
        if (rows := model_index == model).any():
            scalars, given = np.average(quality.scalars[rows], 0, seconds[rows]), np.array(quality.views)[:, rows]
            views, lengths = (np.average(x, 1, seconds[rows]) for x in (given, np.linalg.norm(given, axis=2)))
            views *= (lengths / np.linalg.norm(views, axis=1))[:, None]
        np.testing.assert_allclose(pooled.scalars[model], scalars, rtol=1e-6)
        np.testing.assert_allclose(np.array(pooled.views)[:, model], views, atol=1e-5)


@pytest.mark.parametrize("size", [0, 2, 20])
@pytest.mark.parametrize("count", [3, 1200], ids=["few trials", "every trial"])
def test_agreement_is_the_dot_product_of_each_view(rng, size, count):
    coordinates = rng.standard_normal((30, size)), rng.standard_normal((40, size))
    models, tests = (random_quality(rng, np.ones(len(side)), side) for side in coordinates)
    pairs = Pairs.every(30, 40).take(rng.permutation(1200)[:count])
    naive = [
        [products.sum() for products in np.split(coordinates[0][model] * coordinates[1][test], 2)]
        for model, test in zip(*pairs, strict=True)
    ]
    np.testing.assert_allclose(models.agreement(tests, pairs), naive, atol=1e-5)
    rows = np.hstack([models.scalars[pairs.models], tests.scalars[pairs.tests], naive])
    np.testing.assert_allclose(models.of_trials(tests, pairs), rows, atol=1e-5)


def test_joint_quality_averages_the_subsystems_that_a_recording_has_a_share_in(rng):
    subsystems = [random_conditions(rng, 3, size).quality for size in (20, 8, 0)]
    shares, pairs = np.array([[0.5, 0.5, 0], [0.5, 0.5, 0], [0.2, 0.3, 0.5]]), Pairs.every(3, 3)
    subsystems[2].scalars[:2, 2] = np.nan
    joint = Quality.joint(subsystems, shares)
    for row in range(3):
        naive = sum(share * part.scalars[row] for part, share in zip(subsystems, shares[row], strict=True) if share)
        np.testing.assert_allclose(joint.scalars[row], naive, rtol=1e-6)
    weights = np.sqrt(shares[pairs.models] * shares[pairs.tests])
    naive = sum(weights[:, [at]] * part.agreement(part, pairs) for at, part in enumerate(subsystems))
    np.testing.assert_allclose(joint.agreement(joint, pairs), naive, atol=1e-5)


@pytest.fixture(scope="module")
def with_network(guarded):
    """Give the default recipe's model a network in which every input counts, and a calibrator that stays in bounds."""
    calibrator = Calibrator(np.full((2, 2), 0.2), np.eye(2), np.array([[1.0, 20], [1, 20]]), np.full(2, 1e-6))
    calibration = replace(
        guarded.model.calibration, calibrator=calibrator, network=random_network(np.random.default_rng(0))
    )
    assert all(subsystem.backend.degradation for subsystem in guarded.model.subsystems.values())
    return ew.System(replace(guarded.model, calibration=calibration))


def test_a_model_with_a_network_survives_saving(with_network, testing, tmp_path):
    with_network.save(tmp_path / "model")
    loaded, embeddings = ew.load(tmp_path / "model"), with_network.embed(testing[:6])
    without = ew.System(replace(loaded.model, calibration=replace(loaded.model.calibration, network=None)))
    np.testing.assert_equal(loaded.model.arrays(), with_network.model.arrays())
    assert loaded.fingerprint == with_network.fingerprint != without.fingerprint
    trials = [(testing[0].id, recording.id) for recording in testing[1:6]]
    before, after, plain = (
        system.score(embeddings, trials, spoof_check=False).values for system in (with_network, loaded, without)
    )
    np.testing.assert_array_equal(after, before)
    assert np.abs(plain - before).mean() > 0.05


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_compare_score_and_verify_give_one_ratio_under_a_network(with_network, testing, tmp_path, suffix):
    (first, second), tests = testing[:2], [testing[at] for at in (2, 8, 16)]
    with_network.embed([first, second, *tests]).save(path := tmp_path / f"embeddings.{suffix}")
    trials = [(name, test.id) for name in ("one", "two") for test in tests]
    scores = with_network.score(path, trials, {"one": [first.id], "two": [first.id, second.id]}).values
    assert np.ptp(scores) > 0.5

    store = ew.Voiceprints(tmp_path / "store", with_network)
    store.enroll("one", first.audio, force=True)
    store.enroll("two", first.audio, second.audio, force=True)
    store = ew.Voiceprints(store.path, with_network)
    assert [with_network.compare(first.audio, test.audio).llr for test in tests] == pytest.approx(scores[:3], abs=1e-3)
    verified = [store.verify(name, test.audio).llr for name in ("one", "two") for test in tests]
    assert verified == pytest.approx(scores, abs=1e-3)


def test_a_perceptron_learns_a_known_function_and_folds_in_scaling_and_averaging(rng):
    inputs, batches = rng.standard_normal((4000, 2)), rng.integers(4000, size=(600, 128))
    targets = np.column_stack([np.abs(inputs[:, 0]), np.maximum(*inputs.T) - 1])
    first, second = (train_perceptron(inputs, targets, batches, rng, units=16, rate=0.02, decay=0) for _ in range(2))
    assert np.abs(first(inputs) - targets).mean() < 0.02
    mean = Perceptron.mean([first, second])
    np.testing.assert_allclose(mean(inputs), (first(inputs) + second(inputs)) / 2, atol=1e-6)
    centre, scales = np.array([3.0, -1]), np.array([0.5, 4])
    np.testing.assert_allclose(first.of_unscaled(centre, scales)(inputs * scales + centre), first(inputs), atol=1e-6)


def test_calibrating_again_keeps_the_network_and_widens_the_range(with_network, testing, protocol):
    embeddings, before = with_network.embed(testing), with_network.model.calibration
    odd = embeddings.replace(fit=embeddings.arrays["fit"] - 100)
    calibrated = with_network.calibrate(odd, *protocol)
    after = calibrated.model.calibration
    assert after.network is before.network
    assert after.quality_range.limits[0, 0] < before.quality_range.limits[0, 0]
    unfamiliar, familiar = (system.score(odd, *protocol, spoof_check=False) for system in (with_network, calibrated))
    assert np.abs(unfamiliar.values).max() < 0.1 and ew.evaluate(familiar).cllr < 0.9


def test_only_speakers_of_the_domain_shape_the_back_end(rng):
    names = np.repeat([f"{corpus}-{number}" for corpus in "ab" for number in range(30)], 4)
    vectors = rng.standard_normal((60, 8)).repeat(4, axis=0) + 0.5 * rng.standard_normal((240, 8))
    vectors[120:] += 5
    examples, settings = TrainingExamples.of(vectors, names), BackendSettings(in_domain="a-*", cohort=40)
    backend, alone = train_backend(examples, settings), train_backend(examples[np.arange(120)], settings)
    np.testing.assert_equal(backend.projection.arrays(), alone.projection.arrays())
    np.testing.assert_equal(backend.plda.arrays(), alone.plda.arrays())
    assert (backend.cohort.vectors.mean(axis=1) > 2.5).tolist() == [False] * 30 + [True] * 10
    with pytest.raises(ew.EarwitnessError, match="matches fewer than two speakers"):
        train_backend(examples, BackendSettings(in_domain="c-*"))


def test_the_degradation_model_predicts_errors_of_known_size(rng):
    """Conditions move embeddings along two directions, by a random amount."""
    count, size = 8000, 40

    def drawn():
        clean = rng.standard_normal((count, size)) * np.r_[0.2, 0.2, np.ones(size - 2)]
        shifts = np.pad(rng.standard_normal((count, 2)) * rng.uniform(0, 2, (count, 1)), [(0, 0), (0, size - 2)])
        return clean, clean + shifts

    examples = TrainingExamples.of(np.vstack(drawn()), np.arange(2 * count) % count, np.full(2 * count, 5.0))
    examples = replace(examples, groups=np.arange(2 * count) % count, is_augmented=np.arange(2 * count) >= count)
    model = train_degradation_model(examples, np.zeros(size), np.eye(size), weight=1)
    clean, degraded = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in drawn())
    errors, predicted = ((degraded - clean) ** 2).sum(axis=1), model.predict(degraded)
    assert np.corrcoef(errors, predicted.errors)[0, 1] > 0.9
    assert predicted.errors.mean() == pytest.approx(errors.mean(), rel=0.2)
    assert ((predicted.restored - clean) ** 2).sum(axis=1).mean() < 0.2 * errors.mean()
    assert model.predict(clean).errors.mean() < 0.25 * errors.mean()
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
    assert system.compare(testing[0].audio, testing[2].audio).llr > 2


def test_a_recording_that_fits_far_worse_than_any_in_calibration_is_inconclusive(system, testing, caplog):
    pair = system.embed([testing[0], testing[2]])
    first, second = pair.ids
    odd = pair.replace(fit=pair.arrays["fit"] - np.float32([[0], [100]]))
    verdict = system.compare(odd[first], odd[second])
    assert (verdict.decision, verdict.reason) == ("inconclusive", "audio unlike any that this model was calibrated on")
    assert abs(verdict.llr) < 1e-6 and system.compare(pair[first], pair[second]).llr > 1
    assert system.score(odd, [(first, second)]).values == pytest.approx([0], abs=1e-6)
    assert "have audio unlike any" in caplog.text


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
    assert high == pytest.approx(np.log(24 + 1), abs=0.1)  # 24 targets support odds of 25, by Platt's rule
    for text in (caplog.text, calibrated.describe()):
        assert f"and {high:+.1f}" in text and "it can never accept" in text and "22 speakers or more" in text
        assert "444 target trials" in text


def test_held_out_corpora_calibrate_and_never_reach_the_extractor(training):
    held_out = simulate(14, sessions=2, files=1, seconds=4, seed=7)
    reversed_audio = [replace(r, audio=ew.Audio((r.audio.read(RATE)[::-1].copy(), RATE))) for r in held_out]
    settings = SMALL | {"calibration.conditions": 6}
    first, second = (
        ew.train(training, recipe="baseline", settings=settings, held_out=[c]) for c in (held_out, reversed_audio)
    )
    assert first.provenance.extractor == second.provenance.extractor
    assert first.fingerprint != second.fingerprint
    assert first.model.calibration and first.provenance.calibration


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
