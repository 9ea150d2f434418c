import json
import shutil
import struct

import av
import numpy as np
import polars as pl
import pytest
import soundfile
import soxr

import earwitness as ew
from earwitness.audio import htk
from earwitness.augmentation.voices import RATE
from earwitness.data.trials import read_enrolment
from earwitness.features.deltas import kept_with_deltas, with_deltas
from earwitness.inference.pairing import pair_up
from earwitness.runtime.errors import AudioError, FormatError, ListError, ModelError
from earwitness.training.corpus import read_training_corpora


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def labels(corpus):
    return [
        (recording.id, recording.speaker, recording.session, recording.gender, recording.attack) for recording in corpus
    ]


@pytest.mark.parametrize("order", "><")
def test_htk_files_plain_and_compressed(tmp_path, rng, order):
    frames = rng.normal(0, 5, (20, 3)).astype(np.float32)
    top, bottom = frames.max(axis=0), frames.min(axis=0)
    scales, offsets = 2 * 32767 / (top - bottom), (top + bottom) * 32767 / (top - bottom)
    packed = (
        np.r_[scales, offsets].astype(f"{order}f4").tobytes()
        + (scales * frames - offsets).round().astype(f"{order}i2").tobytes()
    )
    (tmp_path / "a.1").write_bytes(
        struct.pack(f"{order}iiHH", 20, 100_000, 12, 6) + frames.astype(f"{order}f4").tobytes()
    )
    (tmp_path / "b.mfc").write_bytes(struct.pack(f"{order}iiHH", 24, 100_000, 6, 6 | 0o12400) + packed + b"ck")
    front_end = ew.FrontEnd(kind="stored", columns=3, deltas=0, normalisation="none")
    np.testing.assert_array_equal(front_end(tmp_path / "a.1"), frames)
    np.testing.assert_allclose(front_end(tmp_path / "b.mfc"), frames, atol=1e-3)
    assert htk.read_header(tmp_path / "b.mfc").has_deltas
    (tmp_path / "c.htk").write_bytes(struct.pack(">iiHH", 2**31 - 1, 100_000, 4000, 6))
    with pytest.raises(FormatError, match="not as long as its header claims"):
        htk.read_htk(tmp_path / "c.htk")


def test_features_stay_inside_their_folder(tmp_path, speech):
    with pytest.raises(ew.EarwitnessError, match="outside this folder"):
        ew.write_features({"../x": (speech, RATE)}, tmp_path / "out", ew.FrontEnd())


def test_asvspoof_2019_as_unpacked(tmp_path, caplog):
    audio = ["train/flac/LA_T_1000001", "train/flac/LA_T_1000002", "dev/flac/LA_D_1000003", "dev/flac/LA_D_A1000004"]
    lists = {
        "cm_protocols/ASVspoof2019.LA.cm.train.trn.txt": "LA_0079 LA_T_1000001 - - bonafide\nLA_0079 LA_T_1000002 - A01 spoof\n",
        "cm_protocols/ASVspoof2019.LA.cm.dev.trl.txt": "LA_0069 LA_D_1000003 - A02 spoof\n",
        "asv_protocols/ASVspoof2019.LA.asv.dev.male.trn.txt": "LA_0069 LA_D_A1000004,LA_D_A1000005\n",
    }
    lay_out(
        root := tmp_path / "LA",
        {f"ASVspoof2019_LA_{name}": text for name, text in ({f"{a}.flac": "" for a in audio} | lists).items()},
    )
    training = [("LA_T_1000001", "LA_0079", None, None, None), ("LA_T_1000002", "LA_0079", None, None, "A01")]
    development = [("LA_D_1000003", "LA_0069", None, None, "A02"), ("LA_D_A1000004", "LA_0069", None, None, None)]
    assert labels(ew.read_corpus(root)) == labels(ew.read_corpus(tmp_path)) == development + training
    assert (
        labels(ew.read_corpus(root / "ASVspoof2019_LA_train/flac")) == labels(read_training_corpora([root])) == training
    )
    assert "left out 2 recordings outside its training part" in caplog.text
    assert labels(read_training_corpora([root / "ASVspoof2019_LA_dev"])) == development
    (tmp_path / "s").write_text("LA_T_1000002 0\nLA_T_1000001 1\n")
    assert ew.evaluate(tmp_path / "s", root / "ASVspoof2019_LA_train").as_dict()["attacks"]["A01"]["eer"] == 0


@pytest.mark.parametrize(
    ("folder", "ids", "protocol", "rows", "gender"),
    [
        ("wav/T2", "T2_1000001 T2_1000002", "CM_protocol/cm_train.trn", "X {} human human\nX {} A9 spoof", None),
        (
            "ASVspoof2021_LA_eval/flac",
            "LA_E_9332881 LA_E_9332882",
            "keys/LA/CM/trial_metadata.txt",
            "X {} none - bonafide bonafide notrim eval\nX {} alaw ita_tx A9 spoof notrim eval",
            None,
        ),
        (
            "flac_T",
            "T_0000000000 T_0000000001",
            "ASVspoof5.train.tsv",
            "X {} F - - - - bonafide bonafide -\nX {} F - - - AC3 A9 spoof -",
            "f",
        ),
    ],
    ids=["2015", "2021", "5"],
)
def test_the_other_asvspoof_editions(tmp_path, folder, ids, protocol, rows, gender):
    real, fake = ids.split()
    lay_out(tmp_path, {f"{folder}/{real}.flac": "", f"{folder}/{fake}.flac": "", protocol: rows.format(real, fake)})
    for data in (tmp_path, tmp_path / folder, tmp_path / protocol):
        assert labels(ew.read_corpus(data)) == [(real, "X", None, gender, None), (fake, "X", None, gender, "A9")]


def test_voxceleb_and_librispeech_as_unpacked(tmp_path):
    first, second = "id10001/1zcIwhmdeo4/00001.m4a", "id10270/x6uYqmx31kE/00001.wav"
    meta = (
        "VoxCeleb1 ID\tVGGFace1 ID\tGender\tNationality\tSet\nid10001\tA\tm\tIreland\tdev\nid10270\tB\tf\tUSA\ttest\n"
    )
    lay_out(tmp_path / "vox", {f"wav/{first}": "", f"wav/{second}": "", "vox1_meta.csv": meta})
    corpus = ew.read_corpus(tmp_path / "vox")
    assert labels(corpus) == [
        (first, "id10001", "1zcIwhmdeo4", "m", None),
        (second, "id10270", "x6uYqmx31kE", "f", None),
    ]
    assert labels(read_training_corpora([tmp_path / "vox/wav"])) == labels(corpus)[:1]
    trials = ew.read_trials([(first.replace("m4a", "wav"), second)])
    assert pair_up([recording.id for recording in corpus], trials, None, "").rows.tolist() == [0, 1]

    people = ";ID |SEX| SUBSET\n19   | F | train-clean-100 | 25.19 | A |B|\n84 | M | dev-clean | 8 | C\n"
    lay_out(
        tmp_path / "LibriSpeech",
        {"train-clean-100/19/198/19-198-0000.flac": "", "dev-clean/84/1/84-1-0001.flac": "", "SPEAKERS.TXT": people},
    )
    assert labels(read_training_corpora([tmp_path / "LibriSpeech"])) == [
        ("19/198/19-198-0000.flac", "19", "198", "f", None)
    ]
    assert labels(ew.read_corpus(tmp_path / "LibriSpeech/dev-clean")) == [("84/1/84-1-0001.flac", "84", "1", "m", None)]


@pytest.mark.parametrize(
    "text",
    [
        "10017 f tabcd:a\n10017 f tabcd:b\n",
        "10017 m tabcd.sph:A\n10017 m tabcd.sph:B\n",
        "10017 f tabcd A\n10017 f tabcd B\n",
        "10017,tabcd,a,target\n10017,tabcd,b,nontarget\n",
        "modelid\tsegmentid\tside\n10017\ttabcd\ta\n10017\ttabcd\tb\n",
    ],
)
@pytest.mark.parametrize(
    "ids", [["x/jabcd.sph:2", "x/tabcd.sph:1", "x/tabcd.sph:2"], ["jabcd-B", "tabcd-A", "tabcd-B"]]
)
def test_nists_lists_keep_the_sides_of_a_call_apart(tmp_path, text, ids):
    lay_out(tmp_path, {"trials": text, "enrol": "10017 f jabcd.sph:B\n"})
    pairing = pair_up(ids, ew.read_trials(tmp_path / "trials"), read_enrolment(tmp_path / "enrol"), "")
    assert [rows.tolist() for rows in pairing.trial_rows()] == [[0, 0], [1, 2]]


def test_scores_in_the_challenges_layouts(tmp_path):
    table = pl.DataFrame({"model": ["D_1", "D_1"], "test": ["a", "b"], "score": [1.5, -2.0]})
    joint, path = table.with_columns(speaker_llr=3.0, spoof_llr=2.0), tmp_path / "s"
    for scores, layout, start in (
        (table, "voxsrc", "1.5 D_1 a\n"),
        (table, "asvspoof5", "spk\tfilename\tcm-score\tasv-score\tsasv-score\nD_1\ta\t-\t-\t1.5\n"),
        (joint, "asvspoof5", "spk\tfilename\tcm-score\tasv-score\tsasv-score\nD_1\ta\t2.0\t3.0\t1.5\n"),
        (table.drop("model"), "asvspoof5", "filename\tcm-score\na\t1.5\n"),
    ):
        ew.Scores(scores).save(path, layout)
        assert path.read_text().startswith(start)
        assert ew.read_scores(path).table.equals(scores.drop("speaker_llr", "spoof_llr", strict=False))
    (tmp_path / "key").write_text("filename\tcm-label\nb\tspoof\na\tbonafide\n")
    assert ew.evaluate(path, tmp_path / "key").eer == 0
    (tmp_path / "key").write_text(
        "spk\tfilename\tcm-label\tasv-label\nD_1\ta\tbonafide\ttarget\nD_1\tb\tspoof\tspoof\n"
    )
    assert ew.evaluate(ew.Scores(table), tmp_path / "key").as_dict()["spoof_eer"] == 0
    with pytest.raises(ListError, match="cannot be written in the layout"):
        ew.Scores(table.drop("model")).save(path, "voxsrc")


def test_ids_stay_text_in_a_csv_file_and_a_report(tmp_path):
    table = pl.DataFrame({"model": ["=1+1", "@a"], "test": ["<script>", "b"], "score": [-1.0, 2.0]})
    ew.Scores(table).save(tmp_path / "s.csv")
    assert (tmp_path / "s.csv").read_text() == "'=1+1,<script>,-1.0\n'@a,b,2.0\n"
    assert ew.read_scores(tmp_path / "s.csv").table.equals(table)
    key = [("=1+1", "<script>", "spoof", "<script>"), ("@a", "b", "target", "-")]
    ew.write_report(tmp_path / "r.html", {"<script>": ew.evaluate(tmp_path / "s.csv", key)})
    assert "<script>" not in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_list_longer_than_one_chunk_is_read_whole(tmp_path):
    """Lists are parsed 16 MiB at a time. Most line breaks here are inside quotation marks, where no cut may fall."""
    rows = [
        (f"a long model name {at % 3}", "a test,\n" * 20 + f"number {at % 7}", "target" if at % 2 else "nontarget")
        for at in range(100_000)
    ]
    path = tmp_path / "t"
    path.write_bytes("\r\n".join(["model,test,key", *('{},"{}",{}'.format(*row) for row in rows)]).encode())
    assert path.stat().st_size > 17 << 20
    assert ew.read_trials(path).table.rows() == rows
    path.write_text(f"{'a' * 100} {'b' * 100} target\n" * 100_000 + "a b target extra\n")
    assert path.stat().st_size > 17 << 20
    with pytest.raises(ListError, match="line 100001: has more than 3 fields"):
        ew.read_trials(path)


def test_anyones_parquet_file(tmp_path):
    pl.DataFrame({"ID": [7, 8], "embedding": [[1.0, 2.0], [3.0, 4.0]], "speaker": ["a", None]}).write_parquet(
        path := tmp_path / "e.parquet"
    )
    embeddings = ew.read_embeddings(path)
    assert (embeddings.ids.tolist(), embeddings.vectors.tolist(), embeddings.speakers.tolist()) == (
        ["7", "8"],
        [[1, 2], [3, 4]],
        ["a", ""],
    )
    pl.DataFrame({"id": ["a", "b"], "embedding": [[1.0, 2.0], [3.0]]}).write_parquet(path)
    with pytest.raises(ModelError, match="vectors of one length"):
        ew.read_embeddings(path)


def test_check_finds_what_would_spoil_an_experiment(run, tmp_path, files):
    speakers = sorted(path.name for path in (files / "eval").iterdir())
    for part, names in (("a", speakers[:2]), ("b", speakers[1:3])):
        for name in names:
            shutil.copytree(files / "eval" / name, tmp_path / part / name)
    assert json.loads(run("check", tmp_path / "a", "--json", "--strict")[1])["hours"] == pytest.approx(
        48 / 3600, rel=0.01
    )
    (odd := tmp_path / "a/odd").mkdir()
    (odd / "corrupt.wav").write_text("RIFF")
    soundfile.write(odd / "hush.wav", np.zeros(8000), 8000)
    soundfile.write(odd / "again.flac", *soundfile.read(files / "eval" / speakers[0] / "session0/0.wav", dtype="int16"))

    status, out, _ = run("check", tmp_path / "a", tmp_path / "b", "--json")
    found = json.loads(out)
    assert (status, found["recordings"], found["speakers"], found["rates"]) == (0, 11, 3, {"8000": 1, "16000": 9})
    assert (list(found["unreadable"]), found["silent"]) == (["odd/corrupt.wav"], ["odd/hush.wav"])
    assert found["duplicates"] == [["odd/again.flac", f"{speakers[0]}/session0/0.wav"]]
    assert (found["shared_speakers"], len(found["shared_recordings"])) == ([speakers[1]], 4)
    assert 0.7 < found["speech_hours"] / found["hours"] < 1
    status, out, _ = run("check", tmp_path / "a", "--strict")
    assert status == 1 and "corrupt.wav: is not audio" in out


def test_an_unrelated_file_does_not_unlabel_a_tree(tmp_path, caplog):
    lay_out(tmp_path, dict.fromkeys(["train-a/19/1/19-1-0.flac", "train-a/19/1/19-1-1.flac", "sample.wav"], ""))
    assert [recording.speaker for recording in ew.read_corpus(tmp_path)] == ["19", "19", None]
    assert len(read_training_corpora([tmp_path])) == 2
    assert "sample.wav" in caplog.text


@pytest.mark.parametrize(
    "command",
    [
        "features k --out k/wav.scp",
        "detect k --out k/utt2spk",
        "convert e.scp --out e.ark",
        "detect k --out rec.dat",
        "detect k --out store",
    ],
)
def test_nothing_that_a_command_reads_or_cannot_remake_is_written_over(run, tmp_path, monkeypatch, speech, command):
    monkeypatch.chdir(tmp_path)
    lay_out(tmp_path, {"k/wav.scp": "a rec.dat", "k/utt2spk": "a s", "store": "SQLite format 3\0"})
    soundfile.write("rec.dat", speech, RATE, format="WAV")
    ew.Embeddings(["a"], np.ones((1, 2))).save("e.scp")
    before = (tmp_path / command.split()[-1]).read_bytes()
    status, _, err = run(*command.split())
    assert (status, (tmp_path / command.split()[-1]).read_bytes()) == (2, before)
    assert "writing would destroy" in err


def test_ambiguous_scores_and_labels(tmp_path):
    lay_out(tmp_path, {"vox": "2.5 100 1000\n-1.5 100 1001\n", "twice": "a x 1\na y 0\na x -9\n", "e": "m\ta,b\n"})
    assert ew.read_scores(tmp_path / "vox").table.rows() == [("100", "1000", 2.5), ("100", "1001", -1.5)]
    assert read_enrolment(tmp_path / "e") == {"m": ["a", "b"]}
    with pytest.raises(ListError, match="two different scores for a x"):
        ew.evaluate(tmp_path / "twice", [("a", "x", "target"), ("a", "y", "nontarget")])
    (tmp_path / "m.csv").write_text("path,attack\na.wav,None\nb.wav,real\nc.wav,0\nd.wav,1\n")
    assert [recording.attack for recording in ew.read_corpus(tmp_path / "m.csv")] == [None, None, None, "1"]


def test_audio_in_memory_given_the_wrong_way(tmp_path, speech):
    (tmp_path / "a").write_bytes(b"\xff")
    with (tmp_path / "a").open() as text:
        for source, cause in (
            ((RATE, speech), "in that order"),
            (text, "'rb'"),
            (((speech * 32767).astype("i4"), RATE), "as int16"),
        ):
            with pytest.raises(AudioError, match=cause):
                ew.Audio.of(source).read(RATE)


def test_a_header_that_claims_days_of_audio_is_refused_before_decoding(tmp_path, speech):
    soundfile.write(path := tmp_path / "a.flac", speech, RATE)
    content = bytearray(path.read_bytes())
    content[21] |= 0x0F  # the top bits of STREAMINFO's count of samples
    path.write_bytes(content)
    with pytest.raises(AudioError, match=r"claims 1,118 hours"):
        ew.Audio(path).read(RATE)


@pytest.mark.parametrize("settings", [{}, {"normalisation_seconds": 0, "mean_share": 0.5}, {"normalisation": "warp"}])
def test_long_recordings_go_in_blocks_to_the_same_features(rng, settings):
    """A block is 65,536 frames, so the 210,000 or so that are kept make four."""
    statics, kept, front_end = (
        rng.normal(2, 1, (280_000, 4)).astype(np.float32),
        rng.random(280_000) < 0.75,
        ew.FrontEnd(**settings),
    )
    frames = kept_with_deltas(statics, kept, 2)
    np.testing.assert_array_equal(frames, with_deltas(statics, 2)[kept])
    blocks = list(front_end.normalised_blocks(frames))
    assert len(blocks) == 4
    np.testing.assert_allclose(np.concatenate(blocks), front_end.normalise(frames), atol=1e-5)


def test_every_container_gets_the_same_verdict(tmp_path, guarded, testing, testing_spoofs):
    for recording, reason in (
        (testing[3], "the same voice, with no sign of synthesis"),
        (testing[4], "another speaker"),
        (testing_spoofs[0], "likely synthetic"),
    ):
        samples = recording.audio.read(RATE)
        for name, container in (("wav", "WAV"), ("flac", "FLAC"), ("sph", "NIST"), ("mp3", "MP3")):
            soundfile.write(tmp_path / f"x.{name}", samples, RATE, format=container)
        soundfile.write(tmp_path / "stereo.wav", np.outer(soxr.resample(samples, RATE, 48_000), [1, 0.5]), 48_000)
        with av.open(str(tmp_path / "x.m4a"), "w") as file:
            stream, frame = (
                file.add_stream("aac", RATE, layout="mono"),
                av.AudioFrame.from_ndarray(samples[None], "fltp", "mono"),
            )
            frame.sample_rate = RATE
            file.mux(stream.encode(frame) + stream.encode())
        verdicts = [guarded.compare(testing[1].audio, path, costs=ew.Costs(0.3)) for path in tmp_path.iterdir()]
        assert [verdict.reason for verdict in verdicts] == [reason] * 6
