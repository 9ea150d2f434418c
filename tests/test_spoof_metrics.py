import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import earwitness as ew
from earwitness.evaluation.tandem import SpoofCosts, min_adcf, min_tdcf
from earwitness.runtime.errors import DataError, ListError
from earwitness.spoofing.joint import mixture_llr

some_scores = st.lists(st.integers(-6, 6), min_size=1, max_size=12).map(lambda values: np.sort(values).astype(float))


@given(some_scores, some_scores, some_scores)
def test_adcf_equals_a_search_of_every_threshold(targets, nontargets, spoofs):
    costs = [
        0.7 * 2 * np.mean(targets < at) + 0.1 * 3 * np.mean(nontargets >= at) + 0.2 * 5 * np.mean(spoofs >= at)
        for at in np.arange(-7, 8)
    ]
    assert min_adcf(targets, nontargets, spoofs, SpoofCosts(0.7, 0.1, 0.2, 2, 3, 5)) == pytest.approx(min(costs) / 1.3)


def test_tdcf_equals_the_cost_of_running_both_systems_in_turn(rng):
    targets, nontargets, spoofs, real, fake = (rng.normal(mean, 1, 200) for mean in (2, -1, 1, 1.5, 0))
    every = np.sort(np.r_[targets, nontargets])
    threshold = every[np.argmin([abs(np.mean(targets <= at) - np.mean(nontargets > at)) for at in every])]

    def cost(at):
        passes = np.mean(real >= at)
        misses, alarms = 1 - passes * np.mean(targets >= threshold), passes * np.mean(nontargets >= threshold)
        return 0.9405 * misses + 0.095 * alarms + 0.5 * np.mean(fake >= at) * np.mean(spoofs >= threshold)

    least, idle = min(map(cost, np.r_[real, np.inf])), min(cost(-np.inf), cost(np.inf))
    floor = 0.9405 * np.mean(targets < threshold) + 0.095 * np.mean(nontargets >= threshold)
    found = min_tdcf(ew.Roc(real, fake), ew.Roc(targets, nontargets), spoofs)
    assert found == pytest.approx([(least - floor) / (idle - floor), least / idle])


@pytest.mark.parametrize(
    "layout", ["{m} {t} {key} {attack}", "{m} {t} {attack} {key}", "{m} {t} alaw ita_tx {attack} {key} notrim eval"]
)
def test_figures_come_by_attack_and_pooled(run, tmp_path, layout):
    rows = [(4, "target", "bonafide"), (6, "target", "bonafide"), (0, "nontarget", "bonafide")]
    rows += [(9, "spoof", "A10"), (1, "spoof", "A2"), (2, "spoof", "A2")]
    lines = [layout.format(m="m", t=f"t{at}", key=key, attack=attack) for at, (_, key, attack) in enumerate(rows)]
    (tmp_path / "key").write_text("\n".join(reversed(lines)))
    (tmp_path / "s").write_text("".join(f"m t{at} {score}\n" for at, (score, *_) in enumerate(rows)))
    figures = json.loads(
        run("evaluate", tmp_path / "s", "--key", tmp_path / "key", "--json", "--report", tmp_path / "r")[1]
    )
    assert (figures["eer"], figures["sv_eer"], figures["spoofs"]) == (0, 0, 3)
    assert [figures["spoof_eer"], figures["sasv_eer"], figures["min_adcf"]] == pytest.approx(
        [1 / 3, 1 / 4, 0.5 / 3 / 0.595]
    )
    assert [(name, row["spoof_eer"]) for name, row in figures["attacks"].items()] == [("A2", 0), ("A10", 1)]
    assert figures["attack_mean"]["spoof_eer"] == 0.5
    assert "A10" in (tmp_path / "r").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "key",
    [
        "id\tpath\tattack\n007\ta.wav\tbonafide\n7\tb.wav\tS1\n1e5\tc.wav\t\n",
        "LA_1 007 - - bonafide\nLA_1 7 - S1 spoof\nLA_2 1e5 - - bonafide\n",
        "T2 007 human human\nT2 7 S1 spoof\nT5 1e5 human human\n",
        "007 bonafide\n7 spoof\n1e5 bonafide\n",
        "ID;Label\n007;bonafide\n7;spoof\n1e5;bonafide\n",
        "m 007 target bonafide\nn 007 nontarget bonafide\nm 7 spoof S1\nm 1e5 nontarget bonafide\n",
    ],
    ids=["manifest", "asvspoof2019", "asvspoof2015", "pairs", "header", "trials"],
)
def test_a_detectors_scores_join_any_key(tmp_path, key):
    (tmp_path / "key").write_text(key)
    (tmp_path / "s").write_text("7 -1\n1e5 2\n007 3\n")
    roc = ew.evaluate(tmp_path / "s", tmp_path / "key").roc
    assert (roc.targets.tolist(), roc.nontargets.tolist()) == ([2, 3], [-1])


def test_targets_and_spoofs_alone_can_be_evaluated(tmp_path):
    (tmp_path / "s").write_text("m a 2 target\nm b 1 spoof\n")
    assert ew.evaluate(tmp_path / "s").as_dict()["spoof_eer"] == 0


@given(st.floats(-30, 30), st.floats(-30, 30), st.floats(0.01, 0.99))
def test_the_joint_ratio_is_that_of_the_mixture(speaker, countermeasure, share):
    expected = 1 / ((1 - share) / np.exp(speaker) + share / np.exp(countermeasure))
    assert mixture_llr(speaker, countermeasure, share) == pytest.approx(np.log(expected), abs=1e-9)


def two_systems(rng, count=20_000):
    """Scores whose true ratios are (verifier − 5) / 10 and 4 × detector + 1. N(±μ, 2μ) is calibrated."""
    keys = np.repeat(["target", "nontarget", "spoof"], count)
    speaker, countermeasure = (
        rng.normal(np.where(keys == "nontarget", -3, 3), 6**0.5),
        rng.normal(np.where(keys == "spoof", -2, 2), 2),
    )
    trials = pl.DataFrame({"model": "m", "test": np.arange(len(keys)).astype(str), "key": keys})
    return ew.Scores(trials.with_columns(score=10 * speaker + 5)), ew.Scores(
        trials.select("test", score=(countermeasure - 1) / 4)
    )


def test_fusion_recovers_the_true_ratios(rng):
    fusion = ew.train_fusion(*two_systems(rng), spoof_share=0.5)
    assert [10 * fusion.verifier[0], fusion.detector[0] / 4] == pytest.approx([1, 1], abs=0.06)
    assert [fusion.verifier[1], fusion.detector[1]] == pytest.approx([-0.5, 1], abs=0.1)


def test_fuse_takes_two_files_or_one_and_joins_by_id(run, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    verifier, detector = two_systems(rng, 200)
    verifier.save("asv")
    ew.Scores(detector.table.reverse()).save("cm")
    verifier.table.rename({"score": "asv"}).with_columns(cm=detector.values).write_csv("both", separator="\t")
    assert run("fuse", "asv", "cm", "--train", "asv", "--train", "cm", "--key", "both", "--out", "a")[0] == 0
    assert run("fuse", "both", "--train", "both", "--out", "b")[0] == 0
    np.testing.assert_allclose(ew.read_scores("a").values, ew.read_scores("b").values, atol=1e-3)
    assert ew.evaluate("a", "both").as_dict()["sasv_eer"] < ew.evaluate("asv", "both").as_dict()["sasv_eer"] - 0.1


def test_fusion_refuses_scores_that_do_not_fit(rng):
    verifier, detector = two_systems(rng, 200)
    with pytest.raises(ListError, match="has no score for 0, 1"):
        ew.train_fusion(verifier, ew.Scores(detector.table[2:]))
    with pytest.raises(DataError, match="detector's scores do not help"):
        ew.train_fusion(verifier, ew.Scores(detector.table.with_columns(-pl.col("score"))))
    with pytest.raises(DataError, match="needs a key"):
        ew.train_fusion(ew.Scores(verifier.table.drop("key")), detector)


@pytest.mark.parametrize(
    "layout",
    [
        "LA_1 {t} - {attack} {key}",
        "LA_1 {t} alaw ita_tx {attack} {key} notrim eval",
        "E_1 {t} F - - - {tag} {attack} {key} -",
    ],
    ids=["2019", "2021", "5"],
)
def test_a_detectors_figures_come_by_attack_from_an_asvspoof_key(run, tmp_path, layout):
    scores = {"-" if "- {attack}" in layout else "bonafide": [1.0, 2.0], "A2": [-5.0, -3.0], "A10": [1.0, 2.0]}
    rows = [(attack, score) for attack, values in scores.items() for score in values]
    labels = [
        {"key": "spoof", "tag": "AC1"} if a in ("A2", "A10") else {"key": "bonafide", "tag": "-"} for a, _ in rows
    ]
    lines = [layout.format(t=f"t{at}", attack=rows[at][0], **label) for at, label in enumerate(labels)]
    (tmp_path / "key").write_text("\n".join(lines))
    (tmp_path / "s").write_text("".join(f"t{at} {score}\n" for at, (_, score) in enumerate(rows)))
    command = ("evaluate", tmp_path / "s", "--key", tmp_path / "key")

    def cllr(*spoofs):
        return (np.log2(1 + np.exp([-1, -2])).mean() + np.log2(1 + np.exp(spoofs)).mean()) / 2

    figures = json.loads(run(*command, "--json")[1])
    found = {name: [row[key] for key in ("eer", "cm_min_dcf", "cllr")] for name, row in figures["attacks"].items()}
    assert found == {"A2": pytest.approx([0, 0, cllr(-5, -3)]), "A10": pytest.approx([0.5, 1, cllr(1, 2)])}
    assert figures["cllr"] == pytest.approx(cllr(-5, -3, 1, 2))
    text = run(*command, "--report", tmp_path / "page")[1]
    for shown in (text, (tmp_path / "page").read_text(encoding="utf-8")):
        assert all(part in shown for part in ("A10", "Pooled", f"{cllr(-5, -3):.4f}", f"{cllr(1, 2):.4f}"))
