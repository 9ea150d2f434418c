"""Anyone's embeddings, with no audio: training, scoring, studies and verdicts."""

import json

import numpy as np
import polars as pl
import pytest

import earwitness as ew
from earwitness.backend.duration import infer_duration_model

SIZE, ERROR = 16, 3.0


def drawn(speakers, seed, per_speaker=6, seconds=(0.5, 30), prefix="s"):
    """Draw embeddings with variances of 1 for the speaker, 0.1 for the session and ERROR / (seconds + 1) for error."""
    rng = np.random.default_rng(seed)
    model_index = np.repeat(np.arange(speakers), per_speaker)
    lengths = np.exp(rng.uniform(*np.log(seconds), len(model_index)))
    noise = np.sqrt(0.1 + ERROR / (lengths[:, None] + 1)) * rng.standard_normal((len(model_index), SIZE))
    vectors = 3 + rng.standard_normal((speakers, SIZE))[model_index] + noise
    ids = [f"{prefix}{speaker}-{row % per_speaker}" for row, speaker in enumerate(model_index)]
    return ew.Embeddings(ids, vectors.astype(np.float32), lengths, [f"{prefix}{speaker}" for speaker in model_index])


def with_crops(whole, lengths=(1, 3)):
    rng, parts = np.random.default_rng(9), [whole.replace(originals=np.full(len(whole), ""))]
    for length in lengths:
        spread = np.sqrt(ERROR * (1 / (length + 1) - 1 / (whole.seconds[:, None] + 1)))
        vectors = whole.vectors + (spread * rng.standard_normal(whole.vectors.shape)).astype(np.float32)
        columns = {"ids": whole.ids + f"@{length}", "seconds": np.full(len(whole), length), "originals": whole.ids}
        parts.append(whole.replace(vectors=vectors, **columns))
    return ew.Embeddings.joined(parts)


def trials_of(embeddings):
    rows = [(id, speaker) for id, speaker in zip(embeddings.ids, embeddings.speakers, strict=True) if "@" not in id]
    return [
        (model, test, "target" if enrolled == speaker else "nontarget")
        for model, enrolled in rows
        for test, speaker in rows
        if model.endswith("-0") and not test.endswith("-0")
    ]


@pytest.fixture(scope="module")
def backend():
    return ew.train(drawn(200, 0))


@pytest.mark.parametrize("suffix", [".npz", ".parquet", ".ark", ".scp"])
def test_every_container_trains_scores_and_calibrates_alike(run, backend, tmp_path, suffix):
    for name, embeddings in {"train": drawn(200, 0), "test": (tests := drawn(30, 1))}.items():
        (folder := tmp_path / name).mkdir()
        embeddings.save(folder / f"vectors{suffix}")
        for file, labels in {"utt2spk": embeddings.speakers, "utt2dur": embeddings.seconds}.items():
            (folder / file).write_text("".join(map("{} {}\n".format, embeddings.ids, labels, strict=True)))
    (key := tmp_path / "trials").write_text("".join(" ".join(trial) + "\n" for trial in trials_of(tests)))
    model, data = tmp_path / "model", tmp_path / f"test/vectors{suffix}"
    assert run("train", tmp_path / f"train/vectors{suffix}", "--out", model)[0] == 0
    assert run("score", data, "--trials", key, "--model", model, "--out", tmp_path / "scores")[0] == 0
    expected = backend.score(tests, key)
    np.testing.assert_allclose(ew.read_scores(tmp_path / "scores").values, expected.values, atol=1e-3)
    assert run("calibrate", data, "--trials", key, "--model", model, "--out", tmp_path / "refitted")[0] == 0
    assert ew.evaluate(ew.load(tmp_path / "refitted").score(data, key)).cllr < ew.evaluate(expected).cllr + 0.01


def test_durations_alone_show_how_the_error_grows():
    embeddings = drawn(2000, 2)
    model = infer_duration_model(embeddings.vectors, embeddings.speakers, embeddings.seconds, np.zeros(len(embeddings)))
    assert np.trace(model.shape) / SIZE == pytest.approx(ERROR, rel=0.05)
    shuffled = np.random.default_rng(0).permutation(embeddings.seconds)
    assert not infer_duration_model(embeddings.vectors, embeddings.speakers, shuffled, 0 * shuffled).shape.any()


def test_marked_crops_give_the_duration_model_and_are_not_recordings():
    system = ew.train(with_crops(drawn(300, 3, per_speaker=3, seconds=(20, 30))))
    duration = system.model.subsystems["main"].backend.duration
    for seconds in (1, 3):
        assert np.trace(duration.shape) / SIZE / (seconds + duration.knee[0]) == pytest.approx(
            ERROR / (seconds + 1), rel=0.15
        )
    assert system.provenance.recordings == 900


def test_durations_and_variances_each_improve_the_ratios(backend):
    training, tests = drawn(200, 0), drawn(80, 1)
    blind = [table.replace(seconds=None) for table in (training, tests)]
    told = [
        bare.replace(variances=ERROR / (table.seconds + 1))
        for bare, table in zip(blind, (training, tests), strict=True)
    ]
    trials, settings = trials_of(tests), {"scoring.weight": 1}
    worst = ew.evaluate(ew.train(blind[0], settings=settings).score(blind[1], trials)).cllr
    assert ew.evaluate(backend.score(tests, trials)).cllr < 0.95 * worst
    system = ew.train(told[0], settings=settings)
    assert ew.evaluate(system.score(told[1], trials)).cllr < 0.95 * worst
    with pytest.raises(ew.EarwitnessError, match="variances"):
        system.score(blind[1], trials)


def test_an_original_must_be_there():
    embeddings = with_crops(drawn(20, 0, seconds=(20, 30)))
    with pytest.raises(ew.EarwitnessError, match="originals are missing, or versions too: s0-0"):
        ew.train(embeddings.take(slice(1, None)))


def test_spoofed_embeddings_train_a_detector():
    def attacked(real):
        shift = np.float32(4) * (np.arange(SIZE) == 0)
        fake = real.replace(ids="fake " + real.ids, vectors=real.vectors + shift, attacks=np.full(len(real), "A1"))
        return ew.Embeddings.joined([real.replace(attacks=np.full(len(real), "")), fake])

    system, tests = ew.train(attacked(drawn(150, 0, seconds=(5, 30)))), drawn(30, 1, seconds=(5, 30))
    trials = [(*trial, "bonafide") for trial in trials_of(tests)]
    trials += [(model, f"fake {test}", "spoof", "A1") for model, test, key, _ in trials if key == "target"]
    guarded, bare = (
        ew.evaluate(system.score(attacked(tests), trials, spoof_check=check)).as_dict() for check in (True, False)
    )
    assert guarded["spoof_eer"] < 0.7 * bare["spoof_eer"] and guarded["eer"] < 0.05


def test_a_study_uses_marked_crops_or_else_groups_by_length(backend, caplog):
    tests = drawn(30, 1, per_speaker=4, seconds=(20, 30))
    study = ew.study_duration(backend, ew.Protocol.read(with_crops(tests), trials_of(tests)), [1, 3], resamples=10)
    rates = dict(study.table.filter(pl.col("system") == "PLDA").select("condition", "eer").iter_rows())
    assert rates["1 s"] > rates["3 s"] > rates["full"]
    assert study.table["system"].str.contains("oracle").any()

    tests = drawn(30, 1)
    study = ew.study_duration(backend, ew.Protocol.read(tests, trials_of(tests)), [2, 10], resamples=10)
    assert list(study.table["condition"].unique(maintain_order=True)) == ["to 2 s", "to 10 s", "over 10 s", "average"]
    assert not study.table["system"].str.contains("oracle").any() and "grouped by length" in caplog.text
    with pytest.raises(ew.EarwitnessError, match="no noisy versions"):
        ew.study_noise(backend, ew.Protocol.read(tests, trials_of(tests)))


def test_the_voiceprint_commands(run, backend, tmp_path):
    backend.save(model := tmp_path / "model")
    (people := drawn(12, 4, per_speaker=3, seconds=(20, 30))).save(every := tmp_path / "people.npz")
    people.take(np.flatnonzero(~np.char.endswith(people.ids, "-0"))[2:]).save(known := tmp_path / "known.parquet")

    def verdict(*arguments):
        status, out, _ = run(*arguments, "--model", model, "--json")
        return status, json.loads(out)

    status, same = verdict("compare", f"{every}#s1-0", f"{every}#s1-1")
    assert status == 0 and same["llr"] == pytest.approx(backend.score(people, [("s1-0", "s1-1")]).values[0], abs=1e-5)
    assert verdict("enroll", "s1", known)[1]["recordings"] == 2
    assert [verdict("verify", "s1", f"{every}#{name}")[0] for name in ("s1-0", "s2-0")] == [0, 1]
    assert run("enroll-all", known, "--model", model)[0] == 0
    assert [verdict("identify", f"{every}#{name}", "--prior", 0.2)[1]["name"] for name in ("s5-0", "s0-0")] == [
        "s5",
        None,
    ]
    for source, cause in [(every, "name one, as in FILE#s0-0"), (f"{every}#nobody", "no embedding with the id nobody")]:
        status, _, err = run("verify", "s1", source, "--model", model)
        assert status == 2 and cause in err


def test_a_voiceprint_keeps_its_variances(tmp_path):
    training, tests = (
        table.replace(variances=ERROR / (table.seconds + 1)) for table in (drawn(100, 0), drawn(3, 1, seconds=(3, 9)))
    )
    voiceprints = ew.Voiceprints(tmp_path / "store", system := ew.train(training))
    voiceprints.enroll("s0", tests["s0-0"])
    assert voiceprints.verify("s0", tests["s0-1"]).llr == pytest.approx(
        system.score(tests, [("s0-0", "s0-1")]).values[0], abs=1e-3
    )
