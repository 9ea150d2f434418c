"""Every name that the user docs of earwitness 0.1.0 show still exists.

The lists are written out, so that editing the docs cannot shorten them. Add to them, and remove nothing.
"""

import inspect
import json
import pkgutil
import re
import tomllib

import numpy as np
import pytest
from released.observations import AUDIO, ENROLMENT, FOLDER, METHODS, TRIALS, load_model

import earwitness as ew

# Each callable, the number of positional arguments that the docs give it, and its keyword arguments.
CALLS = [
    ("Audio.of", 1, "start end channel"),
    ("Costs", 1, ""),
    ("FrontEnd", 0, "normalisation"),
    ("Protocol.read", 3, ""),
    ("Roc", 0, "targets nontargets"),
    ("SpoofCosts", 6, ""),
    ("Voiceprints", 1, ""),
    ("Voiceprints", 2, ""),
    ("check", 2, ""),
    ("compare_scores", 3, ""),
    ("evaluate", 1, ""),
    ("evaluate", 2, "spoof_costs"),
    ("import_plda", 3, ""),
    ("load", 0, ""),
    ("load", 1, "extractor"),
    ("read_corpus", 1, "allow_commands"),
    ("read_embeddings", 1, ""),
    ("run_demo", 1, ""),
    ("study_duration", 2, "cluster device"),
    ("study_noise", 2, "cluster device"),
    ("study_spoofing", 2, "test trials enroll cluster device"),
    ("train", 2, "recipe settings extractor cache resume cluster device"),
    ("train_fusion", 3, ""),
    ("write_features", 4, ""),
    ("write_report", 2, ""),
    ("backend.plda:train_plda", 1, "rank"),
    ("backend.scatter:Scatter.of", 2, ""),
    ("backend.scoring:plda_sides", 3, ""),
    ("extractors.ivector:ExtractorSettings", 0, "rank"),
    ("extractors.ivector:train_subspace", 3, ""),
    ("extractors.statistics:Statistics.of", 2, "pruning"),
    ("extractors.ubm:UbmSettings", 0, "components"),
    ("extractors.ubm:train_gmm", 2, ""),
    # For a method, the count includes `self`.
    ("Audio.read", 2, ""),
    ("Embeddings.save", 3, ""),
    ("FrontEnd.statics", 2, ""),
    ("Fusion.__call__", 3, ""),
    ("Roc.eer", 1, ""),
    ("Scores.save", 2, ""),
    ("SpoofingStudy.save", 2, ""),
    ("Study.save", 2, ""),
    ("System.adapt", 2, "labelled weight cluster device"),
    ("System.calibrate", 4, "method"),
    ("System.compare", 3, "costs"),
    ("System.describe", 1, ""),
    ("System.detect", 2, "cluster device"),
    ("System.embed", 2, "covariances cluster device"),
    ("System.save", 2, ""),
    ("System.score", 4, "method calibrated spoof_check cluster device"),
    ("System.score", 2, "trials enroll"),
    ("Voiceprints.enroll", 4, ""),
    ("Voiceprints.enroll_embeddings", 2, ""),
    ("Voiceprints.forget", 2, ""),
    ("Voiceprints.identify", 2, "costs"),
    ("Voiceprints.speakers", 1, ""),
    ("Voiceprints.verify", 3, "costs"),
]

VERDICT_OPTIONS = "model json prior miss-cost false-alarm-cost no-spoof-check channel"
READING = "channel skip-unreadable allow-commands"
STUDY = "train test trials enroll out set cluster device"
COMMANDS = {
    "": "quiet",
    "compare": VERDICT_OPTIONS,
    "enroll": "store model replace force channel",
    "enroll-all": "store model",
    "verify": f"store {VERDICT_OPTIONS}",
    "identify": f"store {VERDICT_OPTIONS}",
    "forget": "store",
    "list": "store",
    "detect": f"out model layout cluster device {READING}",
    "demo": "out",
    "train": "out recipe set cache channel cluster device allow-commands",
    "info": "",
    "embed": f"out model covariances cluster device {READING}",
    "score": f"trials out enroll model method set raw no-spoof-check layout cluster device {READING}",
    "calibrate": f"trials out enroll model method {READING}",
    "adapt": "labelled out model weight cluster device",
    "evaluate": "key json report against eer prior miss-cost false-alarm-cost column resamples spoof-priors spoof-costs verifier verifier-key",
    "check": "json strict allow-commands",
    "features": "out recipe encoding allow-commands",
    "convert": "out encoding",
    "import-plda": "out mean transform",
    "fuse": "train out key spoof-share layout",
    "study duration": f"{STUDY} model recipe durations resamples",
    "study noise": f"{STUDY} model recipe snrs noise resamples",
    "study spoofing": STUDY,
}

RECIPES = (
    "default baseline neural neural-ivector saeidi-alku saeidi-alku-cosine saeidi-alku-rs saeidi-alku-ud "
    "saeidi-alku-rs-ud saeidi-alku-rs-mi dhanush-gmm dhanush-gmm-full dhanush-plda dhanush-svm dhanush-fusion "
    "dhanush-ivector dhanush-jfa dhanush-jfa3 lfcc-gmm"
).split()
SETTINGS = {
    "features": "sample_rate window_ms hop_ms taper preemphasis filters low_hz high_hz kind columns cepstra energy deltas "
    "delta_width detect_speech speech_range_db speech_margin_ms normalisation normalisation_seconds mean_share",
    "augmentation": "channels speeds recordings vocoded replayed",
    "ubm": "components covariance iterations frames pruning per_gender relevance",
    "extractor": "rank session_rank spoof_rank half_precision iterations ridge leave_out",
    "encoder": "source file revision sha256 convention seconds thread_safe",
    "copies": "join_seconds seconds",
    "backend": "multi_duration lda wccn length_normalise plda_rank plda_iterations prior_speakers residual cohort channel_weight",
    "scoring": "method uncertainty weight propagation cohort_top",
    "calibration": "folds retrain iterations strangers weigh_streams prior",
    "spoofing": "verifier detector fusion recordings spoof_share unseen_share",
}
CHOICES = {
    "features.taper": "hamming hann povey blackman rectangular",
    "features.kind": "mfcc lfcc logmel",
    "features.normalisation": "mean mean-variance warp none",
    "ubm.covariance": "diagonal full",
    "encoder.convention": "auto wespeaker 3d-speaker",
    "scoring.method": " ".join(METHODS),
    "scoring.uncertainty": "duration posterior",
    "scoring.propagation": "ln pln eln",
    "spoofing.verifier": "bona-fide shared joint none",
    "spoofing.detector": "none excitation gmm svm",
    "spoofing.fusion": "llr sum none",
}
VERDICT_KEYS = (
    "decision llr reason threshold detail speaker_llr spoof_llr speech_seconds enrolment_seconds test_seconds "
    "model_sha256 audio_sha256 model_fingerprint"
).split()


@pytest.mark.parametrize(("name", "positional", "keywords"), CALLS)
def test_python_calls(name, positional, keywords):
    target = pkgutil.resolve_name(f"earwitness.{name}" if ":" in name else f"earwitness:{name}")
    if hasattr(target, "model_fields"):  # the signature of a group of settings takes any keyword
        assert target.model_fields.keys() >= set(keywords.split())
    else:
        inspect.signature(target).bind(*[None] * positional, **dict.fromkeys(keywords.split()))


@pytest.mark.parametrize(("command", "options"), COMMANDS.items())
def test_commands_and_options(run, monkeypatch, command, options):
    monkeypatch.setenv("COLUMNS", "200")
    status, text, _ = run(*command.split(), "--help")
    assert status == 0
    assert set(re.findall(r"--([a-z-]+)", text)) >= set(options.split())


def test_recipes_and_settings(tmp_path):
    for name in RECIPES:
        assert ew.load_recipe(name).features.sample_rate == 16_000
    recipe = ew.load_recipe("baseline")
    for group, keys in SETTINGS.items():
        for key in keys.split():
            ew.load_recipe("baseline", {f"{group}.{key}": getattr(getattr(recipe, group), key)})
    with_spoofs = {"spoofing.detector": "excitation", "spoofing.verifier": "shared"}
    for setting, values in CHOICES.items():
        group, key = setting.split(".")
        for value in values.split():
            recipe = ew.load_recipe("baseline", with_spoofs | {setting: value})
            assert getattr(getattr(recipe, group), key) == value

    further = ("features.cepstra = 19", "ubm.components = 8", "extractor.rank = 8", "backend.lda = 4")
    lines = ['base = "baseline"', "seed = 3", 'streams.neural.encoder.source = "a.onnx"']
    (tmp_path / "recipe.toml").write_text("\n".join(lines + [f"streams.linear.{line}" for line in further]))
    assert ew.load_recipe(tmp_path / "recipe.toml").seed == 3


def test_a_released_recipe_that_sets_the_music_gate_still_loads(tmp_path, caplog):
    """The `info` of 0.1.0 wrote `augmentation.sounds` into every recipe that it printed."""
    (tmp_path / "recipe.toml").write_text('base = "baseline"\n[augmentation]\nsounds = 600\nchannels = 2\n')
    assert ew.load_recipe(tmp_path / "recipe.toml") == ew.load_recipe("baseline", {"augmentation.channels": 2})
    assert "augmentation.sounds is ignored" in caplog.text and "features.speech_detector" in caplog.text
    caplog.clear()
    assert ew.load_recipe("baseline", {"augmentation.sounds": "0"}) == ew.load_recipe("baseline")
    assert not caplog.text


def test_attributes_of_results():
    system = load_model("default")
    verdict = system.compare(AUDIO["ann1"], AUDIO["ann3"])
    assert (verdict.decision == "accept") == bool(verdict) and verdict.reason and np.isfinite(verdict.llr)
    embeddings = system.embed({"known": AUDIO["ann1"]}, covariances=True)
    assert (embeddings.vectors.shape, embeddings.covariances.shape) == ((1, 24), (1, 24, 24))
    assert embeddings.seconds.shape == (1,)
    assert system.score(AUDIO, TRIALS, ENROLMENT).values.shape == (len(TRIALS),)
    assert tomllib.loads(system.describe())["ubm"]["components"] == 8
    with pytest.raises(ew.EarwitnessError):
        ew.load(FOLDER / "missing")


def test_the_parts_that_the_tutorial_uses_alone(tmp_path):
    from earwitness.backend.plda import train_plda
    from earwitness.backend.scatter import Scatter
    from earwitness.backend.scoring import plda_sides
    from earwitness.extractors.ivector import ExtractorSettings, train_subspace
    from earwitness.extractors.statistics import Statistics
    from earwitness.extractors.ubm import UbmSettings, train_gmm

    rows = [f"{AUDIO[name]}\t{name[:3]}\n" for name in ("ann1", "ann2", "ann3", "bob1", "bob2", "eve1")]
    (tmp_path / "corpus.tsv").write_text("".join(["path\tspeaker\n", *rows]), encoding="utf-8")
    corpus, front_end = ew.read_corpus(tmp_path / "corpus.tsv"), ew.FrontEnd(normalisation="warp")
    frames = [front_end(recording.audio) for recording in corpus]
    ubm = train_gmm(np.concatenate(frames), UbmSettings(components=2))
    statistics = Statistics.of(frames, ubm, pruning=0.01)
    vectors = train_subspace([statistics], ubm, ExtractorSettings(rank=2)).posterior(statistics).means
    plda = train_plda(Scatter.of(vectors, [recording.speaker for recording in corpus]), rank=1)
    matrix = plda_sides(plda, vectors[:1], vectors[1:]).matrix()
    assert matrix.shape == (1, 5)
    assert ew.Roc(targets=matrix[0, :2], nontargets=matrix[0, 2:]).eer() < 0.5


def test_the_json_of_verdicts_and_the_store_variable(run, monkeypatch, tmp_path):
    model = ("--model", FOLDER / "models/default.safetensors")
    monkeypatch.setenv("EARWITNESS_STORE", str(tmp_path / "named.sqlite"))
    assert run("enroll", "ann", f"{AUDIO['ann1']}@0-7:1", "--force", *model)[0] == 0
    assert (tmp_path / "named.sqlite").exists()
    assert json.loads(run("verify", "ann", AUDIO["ann3"], "--json", *model)[1]).keys() >= set(VERDICT_KEYS)
    found = json.loads(run("identify", AUDIO["ann3"], "--json", *model)[1])
    assert found.keys() >= {*VERDICT_KEYS, "name", "candidates", "enrolled"}
    assert "speaker_llr" in found["candidates"][0]


def test_the_json_of_evaluations_and_the_values_of_options(run, monkeypatch, tmp_path, rng):
    def figures(*arguments):
        status, text, error = run("evaluate", *arguments, "--json")
        assert status == 0, error
        return json.loads(text).keys()

    monkeypatch.chdir(tmp_path)
    kinds = [("target", "bonafide", 2, 2), ("nontarget", "bonafide", -2, 2), ("spoof", "A1", 1, -2)] * 40
    lines = {"verifier": ["model test key attack score"], "detector": ["test key attack score"]}
    for row, (key, attack, speaker, countermeasure) in enumerate(kinds):
        lines["verifier"].append(f"m{row % 10} t{row} {key} {attack} {rng.normal(speaker)}")
        kind = "spoof" if key == "spoof" else "bonafide"
        lines["detector"].append(f"t{row} {kind} {attack} {rng.normal(countermeasure)}")
    for name, text in lines.items():
        (tmp_path / name).write_text("\n".join(text))

    for convention in ("nearest", "interpolated"):
        names = "eer min_dcf act_dcf cllr min_cllr sv_eer spoof_eer sasv_eer min_adcf attacks attack_mean"
        assert figures("verifier", "--eer", convention) >= set(names.split())
    assert figures("detector", "--verifier", "verifier") >= set(
        "cm_min_dcf cm_act_dcf min_tdcf_2019 min_tdcf_2021".split()
    )
    assert figures("verifier", "--against", "verifier", "--resamples", 20) >= {"eer", "against", "differences"}

    vectors, model = FOLDER / "embeddings/default.npz", FOLDER / "models/default.safetensors"
    (tmp_path / "trials").write_text("ann1 ann3\n")
    for layout in ("voxsrc", "asvspoof5"):
        assert (
            run("score", vectors, "--trials", "trials", "--model", model, "--layout", layout, "--out", layout)[0] == 0
        )
    for encoding in ("binary", "text", "compressed"):
        assert run("convert", vectors, "--encoding", encoding, "--out", f"{encoding}.ark")[0] == 0
