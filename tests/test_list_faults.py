"""Lists as other corpora and tools write them are read rightly, or refused. None is silently misread."""

import csv
import gzip
import json
import tracemalloc

import numpy as np
import polars as pl
import pytest

import earwitness as ew
from earwitness.data.kaldi.directory import read_mapping
from earwitness.data.labels import canonical_name
from earwitness.data.manifest import read_manifest
from earwitness.data.spoof_keys import read_labels
from earwitness.data.trials import read_enrolment, read_protocol
from earwitness.evaluation.text import text_table
from earwitness.inference.pairing import pair_up
from earwitness.runtime.errors import ListError
from earwitness.runtime.progress import log


@pytest.fixture
def write(tmp_path):
    def write(content, name="list.csv"):
        if isinstance(content, list):
            content = "".join(json.dumps(item) + "\n" for item in content)
        (tmp_path / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(content.encode()))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("heading", "real", "fake"),
    [
        ("label", "bona-fide", "spoof"),
        ("Label", "Bona Fide", "Spoofed"),
        ("class", "REAL", "FAKE"),
        ("key", "genuine", "deepfake"),
        ("is_fake", "0", "1"),
        ("is real", "TRUE", "FALSE"),
    ],
)
def test_labels_mark_spoofs_in_a_corpus_and_in_a_key(write, heading, real, fake):
    path = write(f"file,speaker,{heading},start\na.wav,Reader One,{real},\nb.wav,Reader One,{fake},2\n")
    assert [(r.id, r.attack) for r in ew.read_corpus(path)] == [("a.wav", None), ("b.wav@2-", "spoof")]
    roc = ew.evaluate(write("b.wav@2- -1\na.wav 3\n", "scores"), path).roc
    assert (roc.targets.tolist(), roc.nontargets.tolist()) == ([3], [-1])


def test_real_and_fake_are_keys_of_recordings_but_may_be_ids_of_trials(write):
    assert read_labels(write("a real\nb fake\n")).table.rows() == [("a", "bonafide"), ("b", "spoof")]
    assert ew.read_trials(write("a real\nb fake\n")).table.rows() == [("a", "real"), ("b", "fake")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("label\na.wav,s,real\nb.wav,s,edited", "line 3: the label 'edited' is neither"),
        ("label\na.wav,s,real\nb.wav,s,", "line 3: has no label"),
        ("label\na.wav,s,0\nb.wav,s,1", "line 2: the label '0' does not say"),
        ("label\na.wav,s,echt\nb.wav,t,falsch", "line 2: the label 'echt' does not say"),
        ("class\na.wav,s,real\nb.wav,s,wavenet", "line 3: the class 'wavenet' does not say"),
        ("is_fake\na.wav,s,nein\nb.wav,s,ja", "'nein' does not say"),
        ("label,attack\na.wav,s,real,A01", "labelled bona fide, but has the attack 'A01'"),
        ("label,is_fake\na.wav,s,real,yes", "both as bona fide and as a spoof"),
    ],
)
def test_an_unknown_label_is_never_trained_on_as_real(write, text, cause):
    with pytest.raises(ListError, match=cause):
        ew.train(write(f"file,speaker,{text}"))


def test_an_unclear_label_can_be_scored_but_is_no_key(write, caplog):
    path = write("file,speaker,label\na.wav,s,happy\nb.wav,s,sad\n")
    corpus = ew.read_corpus(path)
    assert len(corpus) == 2 and "'happy' does not say" in caplog.text
    with pytest.raises(ListError, match="'happy' does not say"):
        ew.train(list(corpus))
    with pytest.raises(ListError, match="'happy' does not say"):
        ew.evaluate(write("a.wav 1.0\nb.wav 0.0\n", "scores"), path)


def test_labels_that_are_about_something_else(write):
    for text in ("label\na,x,0\nb,y,1\nc,z,2", "type\na,x,read\nb,x,spontaneous", "label,attack\na,x,happy,"):
        assert {recording.attack for recording in ew.read_corpus(write(f"file,speaker,{text}"))} == {None}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("start,duration_ms", "1.5,2000"),
        ("Start (ms),End (ms)", "1500,3500"),
        ("startTimeInMilliseconds,dur", "1500,2"),
        ("segment_start,segment_end", "1.5,3.5"),
        ("onset,offset", "1.5,3.5"),
        ("start_min,length", "0.025,2"),
        ("start_sample,end_sample,sample_rate", "12000,28000,8000"),
        ("start,end", "0:00:01.5,00:00:03.500"),
        ("start,end,start_frame,duration_ticks", "1.5,3.5,150,7"),
    ],
)
def test_times_in_any_unit(write, tmp_path, header, row):
    assert ew.read_corpus(write(f"path,{header}\na.wav,{row}\n")) == [
        ew.Recording("a.wav@1.5-3.5", ew.Audio(tmp_path / "a.wav", 1.5, 3.5))
    ]


@pytest.mark.parametrize(
    "header", ["start,duration_ticks", "start,n_frames", "start_frame,end_frame", "from,to", "t0,t1", "utt_start,end"]
)
def test_a_time_that_is_not_understood_is_an_error(write, header):
    with pytest.raises(ListError, match="looks like a time"):
        ew.read_corpus(write(f"path,{header}\na.wav,1,2\n"))


def test_milliseconds_that_may_be_grouped_in_thousands_are_an_error(write):
    with pytest.raises(ListError, match="decimals or thousands"):
        ew.read_corpus(write("path;start;duration_ms\na.wav;1;2.000\n"))


def test_columns_that_only_resemble_a_span_are_ignored(write, tmp_path):
    path = write("path,duration,start_date,dc_offset,time,from,weekend\na.wav,3,2020-01-02,0.1,12:30,4420794600,1\n")
    assert ew.read_corpus(path)[0].audio == ew.Audio(tmp_path / "a.wav")


@pytest.mark.parametrize("name", ["m.jsonl", "m.json", "m.jsonl.gz"])
def test_nemos_manifests(write, tmp_path, name):
    items = [
        {"audio_filepath": "a.wav", "offset": 0, "duration": 2, "label": 7, "text": "x"},
        {"audio_filepath": "b.wav", "offset": 1, "duration": 2, "label": "two", "channel_selector": 1},
        {"audio_filepath": "b.wav", "offset": 0, "duration": None, "label": "infer", "num_speakers": None},
    ]
    assert ew.read_corpus(write(items, name)) == [
        ew.Recording("a.wav", ew.Audio(tmp_path / "a.wav", 0, 2), "7"),
        ew.Recording("b.wav@1-3:2", ew.Audio(tmp_path / "b.wav", 1, 3, 2), "two"),
        ew.Recording("b.wav", ew.Audio(tmp_path / "b.wav")),
    ]
    items = [{"audio_filepath": f"{label}.wav", "label": label, "speaker": "s"} for label in ("real", "fake")]
    assert [(r.speaker, r.attack) for r in read_manifest(write(items, name))] == [("s", None), ("s", "spoof")]


def lhotse_recording(kind="file", source="call.wav", **more):
    return {"id": "r", "sources": [{"type": kind, "channels": [0, 1], "source": source}], "duration": 9} | more


def test_lhotses_manifests(write, tmp_path):
    def part(name, start, channel, speaker, **more):
        return dict(id=name, recording_id="r", start=start, duration=2, channel=channel, speaker=speaker, **more)

    call, parts = tmp_path / "call.wav", [part("u", 1, 0, "ann", gender="F"), part("v", 3, 1, "bob")]
    recordings = write([lhotse_recording()], "x_recordings_dev.jsonl.gz")
    assert ew.read_corpus(recordings) == [ew.Recording("r", ew.Audio(call))]
    assert ew.read_corpus(write(parts, "x_supervisions_dev.jsonl.gz")) == [
        ew.Recording("u", ew.Audio(call, 1, 3, 1), "ann", gender="f"),
        ew.Recording("v", ew.Audio(call, 3, 5, 2), "bob"),
    ]
    cut = {"start": 2, "duration": 4, "channel": 1, "recording": lhotse_recording(), "type": "MonoCut"}
    cuts = [
        cut | {"id": "c", "supervisions": [part("w", 0, 1, "bob", custom={"label": "spoof"})]},
        cut
        | {"id": "d", "custom": {"label": "real"}, "supervisions": [part("x", -1, 1, "ann"), part("y", 3, 1, "bob")]},
    ]
    for path in (write(cuts, "cuts.jsonl"), write(json.dumps(cuts, indent=2), "cuts.json")):
        assert read_manifest(path) == [
            ew.Recording("c", ew.Audio(call, 2, 6, 2), "bob", attack="spoof"),
            ew.Recording("x", ew.Audio(call, 2, 3, 2), "ann"),
            ew.Recording("y", ew.Audio(call, 5, 6, 2), "bob"),
        ]
    decoded = write([lhotse_recording("command", "flac -cds call.wav")], "m.jsonl")
    assert read_manifest(decoded)[0].audio == ew.Audio(call)
    trusted = ew.read_corpus(write([lhotse_recording("command", "make-audio call")], "m.jsonl"), allow_commands=True)
    assert str(trusted[0].audio) == "make-audio call"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([lhotse_recording("command", "make-audio call")], "would run make-audio"),
        ([lhotse_recording("url", "https://example.invalid/a.wav")], "only local files"),
        ([{"audio_filepath": "s3://example.invalid/a.wav"}], "only local files"),
        ([lhotse_recording(transforms=[{"name": "Speed", "kwargs": {"factor": 1.1}}])], "transform Speed"),
        ([{"id": "c", "tracks": [], "type": "MixedCut"}], "MixedCut"),
        ([{"id": "u", "recording_id": "r", "start": 0, "duration": 1}], "no manifest lists the recording 'r'"),
        ([{"audio_filepath": "a.wav"}, {"text": "x"}], "line 2: lacks the field 'audio_filepath'"),
        ([{"audio_filepath": ["a.wav", "b.wav"]}], "not the name of one file"),
        ([{"id": "r", "sources": 3}], "wrong kind"),
        ('{"audio_filepath": "a.wav"}\n{"audio', "line 2: is not JSON"),
        pytest.param("[" * 100_000, "is not JSON", id="nested"),
    ],
)
def test_json_manifests_that_are_refused(write, content, cause):
    with pytest.raises(ListError, match=rf"m\.jsonl.*{cause}"):
        read_manifest(write(content, "m.jsonl"))


@pytest.mark.parametrize(
    "text",
    [
        "id,model\na,Reader One\nb,Reader One\n",
        'model,id,note\nReader One,a,checked\nReader One,b,"twice,\nby ear"\n',
        "Enrolled\n\nSpeaker;Gender;File\nReader One;f;a\n;;\nReader One;f;b\n",
        "model,id1,id2,id3\nReader One,a,b,\n",
        "model,ids\nReader One,a b\n",
        "model,id\nReader One,a,b\n",
        "modelid\tsegmentid\tside\nReader One\ta\ta\nReader One\tb\ta\n",
    ],
)
def test_enrolment_columns_go_by_the_header(write, text):
    assert read_enrolment(write(text)) == {"Reader One": ["a", "b"]}


def test_more_about_headers(write):
    assert read_enrolment(write("model,id,side\nm,my x,a\nn,my x,B\n")) == {"m": ["my x:a"], "n": ["my x:b"]}
    with pytest.raises(ListError, match="line 2: has more than 2 fields"):
        read_enrolment(write("id,model\na,Smith, Ann\n"))
    for header in ("test,speaker,key", "test,claim,key", "file,speaker,label"):
        assert ew.read_trials(write(f"{header}\nt,m,target\n")).table.rows() == [("m", "t", "target")]


@pytest.mark.parametrize("name", ["Zoe\u0308 B", "Zo\u200bë B", "\ufeffZoë\u00a0B\u200e", "Ｚoe\u200d\u0308 B\u200c"])
def test_spellings_that_read_the_same_are_one_name(write, name):
    assert canonical_name(name) == "Zoë B"
    assert read_enrolment(write(f"model,id\nZoë B,a\u200b\n{name},b\n"))[name] == ["a\u200b", "b"]


@pytest.mark.parametrize("name", ["علی\u200cرضا", "क्\u200dष", "അവന്\u200d", "zoe", "spk²"])
def test_spellings_that_read_differently_stay(name):
    assert canonical_name(name) == name


def test_speakers_are_one_while_ids_still_find_their_files(write, tmp_path):
    names = ["Zo\u200bë/a.wav", "Zoe\u0308/b.wav"]
    for name in names:
        (tmp_path / name).parent.mkdir()
        write("", name)
    manifest = write("path,speaker\n" + "".join(f"{name},{name[:-6]}\n" for name in names))
    for corpus in (ew.read_corpus(tmp_path), ew.read_corpus(manifest)):
        assert {(r.id, r.speaker, r.audio.source.exists()) for r in corpus} == {(name, "Zoë", True) for name in names}
    trials = ew.read_trials([("Zoe\u0308", names[1])])
    assert pair_up(names, trials, read_enrolment({"Zoë": names[0]}), "").enrolment.tolist() == [0]


def test_kaldis_speakers_are_one_in_any_unicode_form(write, tmp_path):
    for name, text in {
        "wav.scp": "a a.wav\nb b.wav",
        "utt2spk": "a Zoë\nb Zoe\u0308",
        "spk2gender": "Zo\u200bë f",
    }.items():
        write(text, name)
    assert [(r.speaker, r.gender) for r in ew.read_corpus(tmp_path)] == [("Zoë", "f")] * 2


def test_one_trial_has_one_score_and_one_key(write):
    key = write("a b target\na b target\na c nontarget\n", "key")
    assert ew.evaluate(write("a b 1.5\na b 1.5\na c 0.5\n"), key).targets == 2
    with pytest.raises(ListError, match=r"list\.csv: has two different scores for a b"):
        ew.evaluate(write("a b 1.5\na b -3.5\na c 0.5\n"), key)
    with pytest.raises(ListError, match="two different scores for a b"):
        ew.evaluate(write("a b 1.5 target\nb a 0.5 nontarget\na b -3.5 target\n"))
    with pytest.raises(ListError, match="key: has two different keys for a b"):
        ew.evaluate(write("a b 1.5\na b 1.5\n"), write("a b target\na b nontarget\n", "key"))


@pytest.mark.parametrize(
    "row",
    [
        "s {} alaw ita_tx {} {} notrim {}",
        "s {} mp3 vcc {} {} notrim {} - - - - -",
        "s {} R3 M3 d4 r1 m1 s4 {} {} trim {}",
    ],
    ids=["LA", "DF", "PA"],
)
def test_one_subset_of_an_asvspoof_2021_key_is_evaluated(write, row, caplog):
    kinds = [
        (*kind, subset) for subset in ("progress", "eval", "hidden") for kind in (("-", "bonafide"), ("A1", "spoof"))
    ]
    key = write("\n".join(row.format(f"u{at}", *kind) for at, kind in enumerate(kinds)), "trial_metadata.txt")
    scores = write("".join(f"u{at} {at}.0\n" for at in reversed(range(6))), "scores")
    for subset, expected in ((None, [2]), ("progress", [0]), ("all", [0, 2, 4])):
        assert ew.evaluate(scores, key, subset=subset).roc.targets.tolist() == expected
    assert "only the subset eval is evaluated, 2 of 6" in caplog.text
    assert ew.evaluate(write("u2 1.0\nu3 0.0\n"), key).eer == 0
    with pytest.raises(ListError, match=r"lacks trials listed in .*: u3"):
        ew.evaluate(write("u2 1.0\nu4 0.0\n"), key)
    with pytest.raises(ListError, match="choose eval, hidden, progress or all"):
        ew.evaluate(scores, key, subset="dev")


def test_an_asvspoof_2021_tree_keeps_its_subsets(run, write, tmp_path):
    (tmp_path / "flac").mkdir()
    kinds = [
        f"{kind} notrim {subset}" for subset in ("eval", "progress", "progress") for kind in ("- bonafide", "A07 spoof")
    ]
    ids = [write("", f"flac/LA_E_100000{at}.flac").stem for at in range(6)]
    write("".join(f"s {name} none - {kind}\n" for name, kind in zip(ids, kinds, strict=True)), "trial_metadata.txt")
    scores = write("".join(f"{name} {at}.0\n" for at, name in enumerate(ids)), "scores")
    for options, targets in (([], 1), (["--subset", "progress"], 2)):
        assert json.loads(run("evaluate", scores, "--key", tmp_path, "--json", *options)[1])["targets"] == targets


def test_two_systems_are_compared_on_one_subset(write):
    trials = [
        (m, f"{t}{s}", "target" if m == t else "nontarget", s) for m in "abc" for t in "abc" for s in ("eval", "hidden")
    ]
    key = write("".join("{} {} none - bonafide {} notrim {}\n".format(*trial) for trial in trials), "key")
    scores = write("".join(f"{m} {t} {at}.5\n" for at, (m, t, *_) in enumerate(trials)), "scores")
    comparison = ew.compare_scores(scores, scores, key, resamples=10)
    assert [evaluation.targets for evaluation in comparison.evaluations.values()] == [3, 3]


@pytest.fixture(scope="module")
def oversized(tmp_path_factory):
    """A gzip file that unpacks to 9 GB, and a file of one line of 64 MB."""
    folder = tmp_path_factory.mktemp("oversized")
    (folder / "packed.gz").write_bytes(gzip.compress(b"a b target\n" * 3_000_000, 6) * 290)
    (folder / "endless.txt").write_bytes(b"a " * (32 << 20))
    return folder


@pytest.mark.parametrize("name", ["packed.gz", "endless.txt"])
@pytest.mark.parametrize(
    "reader", [ew.read_corpus, ew.read_trials, ew.read_scores, read_enrolment, read_labels, read_protocol, read_mapping]
)
def test_oversized_lists_are_refused_in_little_memory(oversized, reader, name):
    tracemalloc.start()
    try:
        with pytest.raises(ListError, match=f"{name}: .* the limit of"):
            reader(oversized / name)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_a_long_line_within_the_limit(write):
    ids = [f"recording-{at}" for at in range(20_000)]
    assert read_enrolment(write(",".join(["m", *ids]))) == {"m": ids}
    with pytest.raises(ListError, match="more columns than the limit"):
        ew.read_trials(write(" ".join(ids) + "\na b\n"))


def test_escape_codes_are_shown_as_text(run, write, caplog):
    name, shown = "x\x1b]0;hi\x07\x9b2J\u202e", r"x\x1b]0;hi\x07\x9b2J\u202e"
    scores = write(f"a b 1\na {name} 0\n", "scores")
    assert shown in run("evaluate", scores, "--key", write("a b target\n"))[2]
    assert shown in run("evaluate", name)[2]
    key = write(f"a b target -\na {name} spoof {name}\n", "key")
    assert shown in run("evaluate", scores, "--key", key)[1]
    assert list(json.loads(run("evaluate", scores, "--key", key, "--json")[1])["attacks"]) == [name]
    assert shown in run("check", write(f"path\tspeaker\n{name}.wav\t{name}\n"))[1]
    log.warning("%s\nnote: forged", name)
    assert caplog.messages[-1] == rf"{shown}\nnote: forged"
    assert text_table([["a\nb\r", "1"]]) == r"a\nb\r  1"


@pytest.mark.parametrize(("name", "separator"), [("s.csv", ","), ("s.TSV", "\t"), ("s.csv.gz", ",")])
@pytest.mark.parametrize(
    "text", ["007", "model", "=1+1", "'=1", "'a", "-x", "@a b", " =1", "# a", "a;=1", "a\t=1", 'a,"b"', "a\nb"]
)
def test_scores_are_written_as_their_extension_says(tmp_path, name, separator, text):
    table = pl.DataFrame({"model": [text, text], "test": ["test", text], "score": [1.0, -2.5]})
    ew.Scores(table).save(path := tmp_path / name)
    assert ew.read_scores(path).table.equals(table)
    with (gzip.open if name.endswith(".gz") else open)(path, "rt", newline="") as file:
        rows = list(csv.reader(file, delimiter=separator))
    assert [score for _, _, score in rows] == ["1.0", "-2.5"]
    assert rows[0][0] in (text, f"'{text}") and rows[0][0].strip()[0] not in "=+-@"


def test_arrays_of_scores_and_labels(rng):
    is_target = rng.random(200) < 0.3
    scores, words = rng.normal(2.0 * is_target), np.where(is_target, "target", "nontarget")
    trials = [("m", str(at), word) for at, word in enumerate(words)]
    expected = ew.evaluate(ew.Scores(ew.read_trials(trials).table.with_columns(score=scores)))
    for labels in (is_target, is_target.tolist(), 1.0 * is_target, 2 * is_target - 1, words, pl.Series(words), trials):
        assert ew.evaluate(scores, labels) == ew.evaluate(scores.tolist(), labels) == expected
    assert ew.evaluate(scores[:, None], np.where(is_target, "real", "fake")).eer == expected.eer
    for arguments, cause in (
        ((scores, is_target[1:]), "199 labels for 200 scores"),
        ((1 * is_target, scores), "come after the scores"),
        ((scores, np.arange(200) % 3), "they have 0, 1, 2"),
        ((scores.reshape(2, -1), is_target), "one value for each trial"),
        ((np.full(200, np.nan), is_target), "the scores"),
        ((scores,), "which trials are targets"),
        (([], []), "the scores|trials"),
    ):
        with pytest.raises(ew.EarwitnessError, match=cause):
            ew.evaluate(*arguments)
