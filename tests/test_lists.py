import gzip
from contextlib import suppress

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import earwitness as ew
from earwitness.data.trials import read_enrolment
from earwitness.runtime.errors import ListError


@pytest.fixture
def write(tmp_path):
    def write(content, name="list.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        "id\tpath\tspeaker\tstart\tend\tgender\n007\tmy files/é.wav\t1e5\t0.5\t2\tf\n7\tb.wav\tZoë\t\t\tm\n",
        "\ufeffID,Path,Speaker,Start,End,Gender\r\n007,my files/é.wav,1e5,0.5,2,F\r\n,,,,,\r\n7,b.wav,Zoë,,,M\r\n\r\n",
        "My corpus;;;;;\n\nid;path;speaker;start;end;sex\n007;my files\\é.wav;1e5;0,5;2,0;Female\n7;b.wav;Zoë;;;male",
        'gender, end, start, Speaker ID, path, id, note\rf,2,"0,5",1e5,"my files/é.wav",007,"a, b"\rm, , , Zoë , b.wav, 7\r',
    ],
    ids=["clean", "spreadsheet", "european", "typed"],
)
def test_manifests_as_people_save_them(write, tmp_path, text):
    assert ew.read_corpus(write(text, "list.csv")) == [
        ew.Recording("007", ew.Audio(tmp_path / "my files/é.wav", 0.5, 2), "1e5", gender="f"),
        ew.Recording("7", ew.Audio(tmp_path / "b.wav"), "Zoë", gender="m"),
    ]


def test_channels_attacks_and_default_ids(write):
    text = "path\tstart\tend\tchannel\tattack\na.wav\t\t\tB\tbonafide\na.wav\t1\t2.5\t\tS1\nb.wav\t\t\ttelephone\t\n"
    assert [(r.id, r.audio.channel, r.attack) for r in ew.read_corpus(write(text))] == [
        ("a.wav:2", 2, None),
        ("a.wav@1-2.5", None, "S1"),
        ("b.wav", None, None),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("id\tpath\n", "no rows"),
        ("id\tspeaker\na\tb\n", "column named path"),
        ("id\tpath\na\ta.wav\nb\t\n", "line 3: has no path"),
        ("id\tpath\na\ta.wav\na\tb.wav\n", "the id 'a' names both"),
        ("id\tpath\tend\na\ta.wav\t1\na\ta.wav\t2\n", "the id 'a' names both"),
        ("path\tstart\n\na.wav\tsoon\n", "line 3: the start 'soon' is not a number"),
        ("path\tstart\tend\na.wav\t3\t2\n", "line 2: the end .* is not after"),
        ("path\tend\na.wav\t1,500\n", "decimals or thousands"),
        ("path\tStart (samples)\na.wav\t500\n", "not in seconds"),
        ("path\tchannel\na.wav\t0\n", "count from 1"),
        ("path,speaker\na,b.wav,c\n", "line 2: has more than 2 fields"),
        ("path\tpath\na.wav\tb.wav\n", "two columns named path"),
        ("path\nhttps://example.invalid/a.wav\n", "is a URL"),
        ("path\né.wav\n".encode("cp1252"), "line 2: is not UTF-8"),
        ("path\na.wav\n".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_bad_manifests_name_the_file_and_the_cause(write, content, cause):
    with pytest.raises(ListError, match=rf"list\.txt.*{cause}"):
        ew.read_corpus(write(content))


@pytest.mark.parametrize("text", ["path,Start (sec),End (sec)\na.wav,1,3\n", "path,offset,duration\na.wav,1,2\n"])
def test_other_names_for_spans(write, tmp_path, text):
    assert ew.read_corpus(write(text))[0].audio == ew.Audio(tmp_path / "a.wav", 1, 3)


def test_folders(tmp_path):
    for name in ("a/s1/x.wav", "a/s2/deep/x.WAV", "b/x.flac", "b/x.wav", "b/notes.txt", "b/._x.wav", ".git/y.wav"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/s1/loop").symlink_to(tmp_path)
    assert [(r.id, r.speaker, r.session) for r in ew.read_corpus(tmp_path)] == [
        ("a/s1/x.wav", "a", "s1"),
        ("a/s2/deep/x.WAV", "a", "s2/deep"),
        ("b/x.flac", "b", None),
        ("b/x.wav", "b", None),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "007 1e5 target\n7 b nontarget\n",
        "\ufeff  007   1e5\tTarget \r\n\r\n# comment\r\n7 b  NonTarget",
        "007,1e5,tgt\n7,b,imp\n",
        "007 1e5 1\n7 b 0\n",
        "1 007 1e5\n0 7 b\n",
        "modelid\tsegmentid\tside\ttargettype\n007\t1e5\ta\ttarget\n7\tb\ta\tnontarget\n",
        "Trials\nLabel;Test;Model\nTRUE;1e5;007\nFALSE;b;7\n",
        "007 1e5 genuine human\n7 b impostor human\n",
        "007 1e5 bonafide target\n7 b bonafide nontarget\n",
        "007 1e5 target bonafide\n7 b nontarget bonafide\n",
        "007 1e5 alaw ita_tx bonafide target notrim eval\n7 b none - bonafide nontarget notrim eval\n",
    ],
    ids="kaldi typed csv digits voxceleb nist header asvspoof2015 asvspoof2019 attack-last asvspoof2021".split(),
)
def test_trial_layouts(write, text):
    assert ew.read_trials(write(text)).table.rows() == [("007", "1e5", "target"), ("7", "b", "nontarget")]


def test_trials_without_keys_from_tuples_and_compressed(write):
    expected = [("a", "1"), ("b", "0")]
    assert ew.read_trials(write("a 1\nb 0\n")).table.rows() == expected
    assert ew.read_trials(write(gzip.compress(b"a 1\nb 0\n"), "list.gz")).table.rows() == expected
    assert ew.read_trials(expected).table.rows() == expected
    assert ew.read_trials([("a", "b", True)]).table.rows() == [("a", "b", "target")]
    assert ew.read_trials(write("my a.wav\tmy b.wav\n")).table.rows() == [("my a.wav", "my b.wav")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a\nb\n", "needs a model and a test"),
        ("a b target\nc\n", "line 2: has no"),
        ("a b target\na c maybe\na d nontarget\n", "line 2: the key 'maybe'"),
        ("1 5 0\n0 6 1\n", "first or the last"),
    ],
)
def test_bad_trial_lists(write, text, cause):
    with pytest.raises(ListError, match=cause):
        ew.read_trials(write(text))


@pytest.mark.parametrize(
    "text",
    [
        "m a b\nn c\n",
        "m,a,b\r\nn,c,\r\n",
        "m a,b\nn c",
        "\ufeffModel\tID\nm\ta\nn\tc\nm\tb\nm\ta\n",
        '"m";"a";"b"\n\nn;c',
    ],
)
def test_enrolment_layouts(write, text):
    assert read_enrolment(write(text)) == {"m": ["a", "b"], "n": ["c"]}


def test_a_model_with_no_recordings(write):
    with pytest.raises(ListError, match="line 2: the model 'n' has no recordings"):
        read_enrolment(write("m a\nn\n"))


@pytest.mark.parametrize(
    "text",
    [
        "1 0 2.5\n1 1 -1\n",
        "1;0;2,5\n1;1;-1\n",
        "1 0 2,5\n1 1 -1,0\n",
        "1 0 2.5 target\n1 1 -1 nontarget\n",
        "score,test,model\n2.5,0,1\n-1e0,1,1\n",
    ],
)
def test_score_layouts(write, text):
    assert ew.read_scores(write(text)).table.select("model", "test", "score").rows() == [
        ("1", "0", 2.5),
        ("1", "1", -1),
    ]


def test_one_of_several_score_columns(write):
    path = write("model\ttest\tkey\tasv\tcm\na\tb\ttarget\t1\t2\n")
    with pytest.raises(ListError, match="--column"):
        ew.read_scores(path)
    assert ew.read_scores(path, "cm").values.tolist() == [2]


@pytest.mark.parametrize("name", ["plain", "with space", "a,b", 'say "a"', "a;b"])
@pytest.mark.parametrize("file", ["scores", "scores.gz"])
def test_scores_read_back_as_they_were_saved(tmp_path, name, file):
    scores = ew.Scores(pl.DataFrame({"model": [name, "007"], "test": ["1e5", name], "score": [1.25, -3.0]}))
    scores.save(tmp_path / file)
    assert ew.read_scores(tmp_path / file).table.equals(scores.table)


def test_scores_join_their_key_by_id(write):
    scores = write("a x 3\na y 1\nb x 0\nb y 2\na x 3\n")
    evaluation = ew.evaluate(scores, write("b y target\nb x nontarget\na y nontarget\na x target\n", "key"))
    np.testing.assert_array_equal(evaluation.roc.targets, [2, 3, 3])
    np.testing.assert_array_equal(evaluation.roc.nontargets, [0, 1])


@pytest.mark.parametrize(
    ("scores", "key", "cause"),
    [
        ("a x 1\na y 2\n", "a x target\n", "key: lacks trials scored in .*: a y"),
        ("a x 1\n", "a x target\na y nontarget\n", "lacks trials listed in .*: a y"),
        ("a x 1\n", "a x target\na x nontarget\n", "two different keys for a x"),
        ("a x 1\na y 2\n", "a x\na y\n", "no column that says"),
        ("a x 1\na y nan\n", "a x target\na y nontarget\n", "line 2: the score 'nan' is not a number"),
        ("a x 1\na y 2\n", "a x nontarget\na y nontarget\n", "no target trials"),
    ],
)
def test_scores_that_do_not_fit_their_key(write, scores, key, cause):
    with pytest.raises(ew.EarwitnessError, match=cause):
        ew.evaluate(write(scores), write(key, "key"))


PIECES = [*'\t\n\r ,;"#\0é01{}', "\n", "path", "id", "model", "test", "start", "score", "key", "target", "1.5", "a"]


@pytest.mark.parametrize("reader", [ew.read_corpus, ew.read_trials, ew.read_scores, read_enrolment])
@settings(max_examples=300)
@given(content=st.lists(st.sampled_from(PIECES), max_size=25).map("".join) | st.binary(max_size=30))
def test_any_text_gives_a_value_or_an_earwitness_error(write, reader, content):
    with suppress(ew.EarwitnessError):
        assert len(reader(write(content))) > 0
