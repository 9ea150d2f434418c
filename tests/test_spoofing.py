import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from conftest import spoofs_of
from scipy import linalg, signal
from sklearn.svm import SVC

import earwitness as ew
from earwitness.augmentation.attacks import replayed
from earwitness.augmentation.voices import RATE
from earwitness.backend.cross_validation import out_of_domain_clusters
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.svm import train_one_class, train_svm
from earwitness.features import excitation as cues
from earwitness.runtime.errors import DataError, ModelError
from earwitness.spoofing.base import SpoofLabels
from earwitness.spoofing.detector import log_probabilities
from earwitness.spoofing.joint import mixture_llr
from earwitness.studies.demo import write_audio

PAPER = {"ubm.components": 16, "extractor.rank": 20, "extractor.iterations": 3, "backend.lda": 15}


def naive_cues(frame):
    middle = frame[cues.ORDER + 80 : cues.ORDER + 240]
    emphasised = signal.lfilter([1, -0.94], 1, frame - middle.mean())[1:]
    windowed = emphasised[cues.ORDER :] * np.hanning(320)
    r = np.correlate(windowed, windowed, "full")[319:]
    predictor = np.r_[1, -linalg.solve_toeplitz(np.r_[r[0] * (1 + 1e-4), r[1 : cues.ORDER]], r[1 : cues.ORDER + 1])]
    e = signal.lfilter(predictor, 1, emphasised)[cues.ORDER :] * signal.windows.tukey(320, 0.4)
    e /= np.linalg.norm(e)
    waveform, energy = np.correlate(e, e**3, "full") / np.sum(e**4), np.correlate(e**2, e**4, "full") / np.sum(e**6)
    spans = [side * np.arange(*ends) for ends in ((2, 4), (4, 7), (7, 13), (13, 25)) for side in (-1, 1)]
    moments = [np.log(320 * np.sum(e**4)), abs(np.sum(e**3)) * 320**0.5, np.log(np.abs(e).sum() / 320**0.5)]
    return np.r_[moments, waveform[311:319], waveform[320:328], [np.log(energy[319 + s].mean() + 1e-5) for s in spans]]


def test_the_cues_equal_their_equations_wherever_the_blocks_are_cut(testing):
    samples = testing[0].audio.read(cues.RATE)[:8000]
    (found,) = cues.excitation([samples])
    expected = [naive_cues(samples[t * 160 :][:333].astype(float)) for t in range(len(found))]
    np.testing.assert_allclose(found[:, cues.LOG_KURTOSIS :], expected, atol=0.02)
    np.testing.assert_array_equal(np.vstack([*cues.excitation(np.split(samples, [7, 1000, 1001]))]), found)


@pytest.mark.parametrize("period", [25, 50, 100])
def test_the_period_is_found_and_the_cues_see_phase_but_not_polarity(rng, period):
    pulses = (np.arange(4000) % period == 0) + rng.normal(0, 0.003, 4000)
    sharp = signal.lfilter([1], [1, -1.2, 0.8], pulses).astype(np.float32)
    lopsided = signal.lfilter([-0.6, 1], [1, -0.6], sharp).astype(np.float32)  # all-pass: the spectrum is the same
    plain, turned, other = (np.median(*cues.excitation([form]), axis=0) for form in (sharp, -sharp, lopsided))
    assert np.exp(plain[cues.LOG_PERIOD]) == pytest.approx(period, abs=0.1)
    assert plain[cues.VOICING] > 0.8
    np.testing.assert_allclose(turned, plain, atol=1e-4)
    assert other[cues.LOG_KURTOSIS] < plain[cues.LOG_KURTOSIS] - 0.3


def test_the_stored_svm_scores_as_scikit_learns(rng):
    vectors = rng.normal(3, [1, 10, 0.1], (300, 3))
    labels, standard = vectors[:, 0] + rng.normal(0, 0.5, 300) > 3.5, (vectors - vectors.mean(0)) / vectors.std(0)
    expected = SVC(C=5, gamma=0.5 / 3, class_weight="balanced").fit(standard, labels).decision_function(standard)
    np.testing.assert_allclose(train_svm(vectors, labels)(vectors), expected, atol=0.01)


def test_one_class_notices_what_breaks_a_correlation(rng):
    one_class = train_one_class(rng.multivariate_normal([1, 2], [[1, 0.9], [0.9, 1]], 50_000), np.array([[5, 6]]))
    along, _, toward_known = vectors = np.array([[0, 1], [2, 1], [2, 3]])
    np.testing.assert_allclose(one_class(vectors), -np.log1p([2 / 2.4, 2 / 0.6, 0]), atol=0.03)
    assert one_class(toward_known, all_directions=True) == pytest.approx(one_class(along), abs=0.03)


def test_one_score_rejects_both_other_people_and_spoofs(guarded, testing, testing_spoofs, attacked):
    embeddings = guarded.embed(testing + testing_spoofs)
    joint, speaker = (guarded.score(embeddings, *attacked, spoof_check=check) for check in (True, False))
    defended, undefended = ew.evaluate(joint).as_dict(), ew.evaluate(speaker).as_dict()
    assert defended["spoof_eer"] < 0.05 < 0.15 < undefended["spoof_eer"]
    assert defended["eer"] < 0.1
    spoof_llrs = joint.table.join(guarded.detect(embeddings).table, on="test", maintain_order="left")["score_right"]
    np.testing.assert_allclose(joint.values, mixture_llr(speaker.values, spoof_llrs.to_numpy(), 0.003), atol=0.05)
    np.testing.assert_allclose(guarded.score(testing + testing_spoofs, *attacked).values, joint.values, atol=1e-3)
    with pytest.raises(ModelError, match="lacks the spoof detector's scores"):
        guarded.score(embeddings.replace(genuine=None), *attacked)


def test_level_silence_and_length_do_not_change_what_is_detected(guarded, speech, testing_spoofs):
    for samples, sign in ((speech, 1), (testing_spoofs[0].audio.read(RATE), -1)):
        forms = [samples, samples / 30, np.pad(samples, 3 * RATE), samples[: 2 * RATE], np.tile(samples, 4)]
        llrs = sign * guarded.detect({at: (form, RATE) for at, form in enumerate(forms)}).values
        assert llrs.min() > (0.2 if sign > 0 else 1)  # undetected attacks keep every ratio below ln(1 / 0.8)
        np.testing.assert_allclose(llrs[1:3], llrs[0], atol=0.3)


def test_detect_on_the_command_line(run, tmp_path, guarded, system, testing, testing_spoofs):
    guarded.save(tmp_path / "model")
    write_audio(
        tmp_path,
        clips := testing[:3] + testing_spoofs[:3] + [ew.Recording("hush.wav", ew.Audio((np.zeros(RATE), RATE)))],
    )
    (tmp_path / "m.tsv").write_text(
        "path\tattack\n" + "".join(f"{recording.id}\t{recording.attack or ''}\n" for recording in clips)
    )
    status, _, err = run("detect", tmp_path / "m.tsv", "--model", tmp_path / "model", "--out", tmp_path / "s")
    lines = [line.split() for line in (tmp_path / "s").read_text().splitlines()]
    assert (status, [name for name, _ in lines]) == (0, [recording.id for recording in clips])
    assert np.sign([float(score) for _, score in lines]).tolist() == [1, 1, 1, -1, -1, -1, 0]
    assert "hush.wav" in err
    assert (
        json.loads(run("evaluate", tmp_path / "s", "--key", tmp_path / "m.tsv", "--json")[1])["attacks"]["S1"]["eer"]
        == 0
    )
    assert "likely synthetic" in run("detect", tmp_path / testing_spoofs[0].id, "--model", tmp_path / "model")[1]
    with pytest.raises(ModelError, match="has no spoof detector"):
        system.detect(testing)


@pytest.mark.parametrize(("attack", "forge"), [("vocoded", None), ("replayed", replayed)])
def test_a_detector_trains_on_bona_fide_speech_alone(training, testing, testing_spoofs, attack, forge):
    system = ew.train(training, settings={"spoofing.verifier": "none", f"augmentation.{attack}": 2})
    assert system.provenance.attacks == [attack]
    assert (
        ew.evaluate(system.detect(testing + (spoofs_of(testing, "R", forge) if forge else testing_spoofs))).eer < 0.15
    )
    with pytest.raises(ModelError, match="only detects spoofs"):
        system.compare(testing[0].audio, testing[1].audio)


@pytest.mark.parametrize("recipe", ["lfcc-gmm", "dhanush-gmm-full", "dhanush-fusion", "dhanush-jfa3"])
def test_the_papers_systems_work_and_survive_saving(
    tmp_path, training, training_spoofs, testing, testing_spoofs, attacked, recipe
):
    sizes = {"extractor.session_rank": 5, "extractor.spoof_rank": 10} if "jfa" in recipe else {}
    system = ew.train(training, training_spoofs, recipe=recipe, settings=PAPER | sizes)
    system.save(tmp_path / "model")
    loaded, clips = ew.load(tmp_path / "model"), testing + testing_spoofs
    detected = loaded.detect(clips)
    assert ew.evaluate(detected).eer < 0.3
    np.testing.assert_array_equal(detected.values, system.detect(clips).values)
    if recipe == "dhanush-fusion":
        fused, raw = (loaded.score(clips, *attacked, calibrated=calibrated) for calibrated in (True, False))
        llrs = fused.table.join(detected.table, on="test", maintain_order="left")["score_right"].to_numpy()
        np.testing.assert_allclose(
            fused.values, raw.values + system.model.detector.sum_scale * log_probabilities(llrs), atol=1e-3
        )


def test_a_speaker_subspace_is_no_wider_than_its_speakers(training, training_spoofs, caplog):
    settings = PAPER | {"extractor.session_rank": 5, "extractor.spoof_rank": 10, "calibration.folds": 0}
    system = ew.train(training[:36], training_spoofs[:36], recipe="dhanush-jfa3", settings=settings)
    assert system.model.extractors[0].subspace.ranks.tolist() == [11, 10, 5]
    assert "11 + 10 + 5 dimensions, not 20 + 10 + 5" in caplog.text


def test_a_recipe_for_spoofs_needs_some(training):
    with pytest.raises(DataError, match="this recipe needs spoofs"):
        ew.train(training, recipe="dhanush-jfa")


def test_a_detector_is_calibrated_on_other_people_and_sees_the_voices_that_its_spoofs_imitate():
    labels = SpoofLabels(np.arange(1200) >= 200, np.r_[np.arange(400) % 10, 10 + np.arange(800) % 80])
    assert not set(labels.speakers[labels.halves()]) & set(labels.speakers[~labels.halves()])
    chosen = labels.take(labels.sample(200, seed=0))
    assert np.bincount(chosen.is_bona_fide * (1 + (chosen.speakers >= 10))).tolist() == [100, 50, 50]


def test_out_of_domain_clusters_are_the_small_corpora(rng):
    corpora = np.repeat([0, 1, 2], [60, 20, 15])
    voices = rng.standard_normal((95, 30)) + 2 * rng.standard_normal((3, 30))[corpora]
    examples = TrainingExamples.of(
        np.repeat(voices, 2, axis=0) + rng.normal(0, 0.1, (190, 30)), np.repeat(np.arange(95), 2)
    )
    clusters = out_of_domain_clusters(examples, [np.array(["0", "94"])])
    assert [sorted(map(int, cluster)) for cluster in clusters] == [list(range(80, 94)), list(range(60, 80))]


def test_the_study(run, tmp_path, monkeypatch, trainings, training, training_spoofs, testing, testing_spoofs, attacked):
    unknown = spoofs_of(testing[2::4], "=<b>", replayed)
    for name, clips in (("train", training + training_spoofs), ("test", testing + testing_spoofs + unknown)):
        write_audio(
            tmp_path, files := [replace(recording, id=f"{name}/{at}.wav") for at, recording in enumerate(clips)]
        )
        rows = [(a.id, b.id, a.speaker, a.session, a.attack) for a, b in zip(clips, files, strict=True)]
        pl.DataFrame(
            rows, ["id", "path", "speaker", "session", "attack"], orient="row", infer_schema_length=None
        ).write_csv(tmp_path / f"{name}.csv")
    trials = attacked[0] + [(recording.speaker, recording.id, "spoof", recording.attack) for recording in unknown]
    (tmp_path / "trials").write_text("".join(" ".join(trial) + "\n" for trial in trials))
    (tmp_path / "enroll").write_text("".join(" ".join([name, *ids]) + "\n" for name, ids in attacked[1].items()))
    monkeypatch.chdir(tmp_path)

    settings = PAPER | {"extractor.session_rank": 5, "extractor.spoof_rank": 10}
    options = [f"--set={key}={value}" for key, value in settings.items()]
    status, out, err = run(
        *"study spoofing --train train.csv --test test.csv --trials trials --enroll enroll --out o".split(), *options
    )
    assert status == 0, err
    ranks = [tuple(block.stop - block.start for block in extractor.subspace.blocks) for _, extractor in trainings]
    assert list(dict.fromkeys(ranks)) == [(20,), (20, 5), (20, 10, 5)]
    assert sum(line.startswith("Subspace:") for line in err.splitlines()) == 3 < len(trainings)
    assert len({id(extractor.ubm) for _, extractor in trainings}) == 1
    table = pl.read_csv("o/results.csv")
    assert table.group_by("task").agg(pl.n_unique("system")).sort("task")["system"].to_list() == [6, 5]
    eers = dict(table.filter(task="verification", system="dhanush-jfa").select("attack", "eer").rows())
    assert list(eers) == ["S1", "Mean, known", "'=<b>", "Mean, unknown", "Mean, all", "Non-targets"]
    assert eers["Mean, all"] == pytest.approx((eers["S1"] + eers["'=<b>"]) / 2, abs=1e-5)

    alone = ew.train("train.csv", recipe="dhanush-jfa", settings=PAPER | {"extractor.session_rank": 5})
    figures = ew.evaluate(alone.score("test.csv", "trials", "enroll", calibrated=False), eer="hull").as_dict()
    assert eers["S1"] == pytest.approx(figures["attacks"]["S1"]["spoof_eer"], abs=1e-5)
    page = (tmp_path / "o/report.html").read_text(encoding="utf-8")
    assert "Figure 2" in page and "<b>" not in page
    assert out.strip() == (tmp_path / "o/tables.txt").read_text(encoding="utf-8").strip()
