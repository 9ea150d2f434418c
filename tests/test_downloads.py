"""Downloads from a server on loopback, and the open corpora in their makers' layouts."""

import io
import logging
import socket
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from archive_server import serving, tar_of

from earwitness.data.open_corpora import LIBRISPEECH, SETUP_CORPORA, SPEECH_COMMANDS, SPEECHOCEAN
from earwitness.runtime.downloads import DownloadError, download, unpack
from earwitness.runtime.errors import WriteError

CONTENT = np.random.default_rng(0).bytes(300_000)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    with serving(monkeypatch) as server:
        yield server


@pytest.fixture
def archive(server):
    return server.publish("voices.tar.gz", CONTENT)


def starts(server):
    return [start for _, start in server.requests]


def test_a_file_is_downloaded_once_and_again_if_it_is_damaged(server, archive, tmp_path, caplog):
    server.more_headers = {"Content-Encoding": "gzip"}
    with caplog.at_level(logging.INFO, "earwitness"):
        assert download(archive, tmp_path).read_bytes() == download(archive, tmp_path).read_bytes() == CONTENT
    assert len(server.requests) == 1 and "Downloading voices.tar.gz: 100%" in caplog.text
    (tmp_path / archive.name).write_bytes(CONTENT[::-1])
    assert download(archive, tmp_path).read_bytes() == CONTENT
    assert [path.name for path in tmp_path.iterdir()] == [archive.name]


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_cut_connection_is_resumed(server, archive, tmp_path, honours_range):
    server.honours_range, server.statuses, server.cuts = honours_range, [503], [50_000, 100_000]
    assert download(archive, tmp_path).read_bytes() == CONTENT
    assert starts(server) == [0, 0, 50_000, 150_000 if honours_range else 100_000]


def test_a_download_that_gets_no_further_stops_and_the_next_resumes_it(server, archive, tmp_path):
    server.honours_range, server.cuts = False, [70_000] * 5
    with pytest.raises(DownloadError, match=r"voices\.tar\.gz: cannot be downloaded .*again to resume"):
        download(archive, tmp_path)
    assert archive.missing_bytes(tmp_path) == 230_000 and not (tmp_path / archive.name).exists()
    server.honours_range = True
    assert download(archive, tmp_path).read_bytes() == CONTENT
    assert starts(server)[-1] == 70_000


def test_a_wrong_hash_leaves_nothing(server, archive, tmp_path):
    server.files[archive.name] = CONTENT[::-1]
    with pytest.raises(DownloadError, match=f"does not have the SHA-256 {archive.sha256}"):
        download(archive, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_login_page_or_a_missing_file_spares_what_was_downloaded(server, archive, tmp_path):
    archive.partial_file(tmp_path).write_bytes(CONTENT[:1000])
    server.honours_range, server.files[archive.name] = False, b"<html>Log in</html>"
    with pytest.raises(DownloadError, match="offers 19 bytes, not 300000"):
        download(archive, tmp_path)
    server.files.clear()
    with pytest.raises(DownloadError, match="HTTP 404"):
        download(archive, tmp_path)
    assert starts(server) == [1000, 1000] and archive.missing_bytes(tmp_path) == 299_000


def test_a_full_disk_is_named_and_the_download_resumes(server, archive, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(WriteError, match=r"voices\.tar\.gz: cannot be written .*make room"):
            download(archive, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert download(archive, tmp_path).read_bytes() == CONTENT
    assert starts(server) == [0, 200_000]


@pytest.mark.parametrize(("variable", "path"), [("HTTP_PROXY", ""), ("EARWITNESS_MIRROR", "/corpora/")])
def test_a_proxy_or_a_mirror_takes_the_hosts_place(server, archive, tmp_path, monkeypatch, variable, path):
    with serving(monkeypatch) as other:
        other.publish(archive.name, CONTENT)
        monkeypatch.setenv(variable, other.url + path)
        assert download(archive, tmp_path).read_bytes() == CONTENT
    assert not server.requests and other.requests == [(path + archive.name if path else archive.url, 0)]


def test_a_bad_mirror_is_named_without_its_password(archive, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for scheme, cause in (("http://", "refused"), ("", "not a valid http or https address")):
            monkeypatch.setenv("EARWITNESS_MIRROR", f"{scheme}ann:secret@127.0.0.1:{closed.getsockname()[1]}")
            with pytest.raises(DownloadError, match=cause) as error:
                download(archive, tmp_path)
            assert "127.0.0.1" in str(error.value) and "secret" not in str(error.value)


def test_unpacking_stays_within_the_folder(tmp_path):
    file, folder = tmp_path / "a.tar.gz", tmp_path / "out"
    file.write_bytes(tar_of({"up": "..", "up/kept": b"1"}))
    unpack(file, folder)
    assert (folder / "up/kept").read_bytes() == b"1" and not (folder / "up").is_symlink()
    for name in ("../escaped", str(tmp_path / "escaped")):
        file.write_bytes(tar_of({name: b"1"}))
        with pytest.raises(DownloadError, match="outside the folder"):
            unpack(file, folder)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar.gz", "out"]
    file.write_bytes(tar_of({"long": CONTENT})[:100_000])
    with pytest.raises(DownloadError, match="not a whole tar archive"):
        unpack(file, folder)


def second_at(level):
    soundfile.write(buffer := io.BytesIO(), np.full(16_000, level), 16_000, format="WAV")
    return buffer.getvalue()


def fetched(corpus, server, folder, *contents):
    archives = tuple(server.publish(f"{at}.tar.gz", tar_of(files)) for at, files in enumerate(contents))
    return replace(corpus, archives=archives).fetch(folder, folder / "unpacked")


def labels(recordings):
    return [(recording.speaker, recording.session, recording.gender) for recording in recordings]


def test_librispeech_has_chapters_and_genders_and_nothing_held_out(server, tmp_path):
    readers = {
        "LibriSpeech/SPEAKERS.TXT": b";ID  |SEX| SUBSET\n84   | F | dev-clean | 8.0 | A\n116  | M | dev-other | 9 | B\n"
    }
    clean = {f"LibriSpeech/dev-clean/84/{chapter}/84-{chapter}-0000.flac": second_at(0.1) for chapter in (11, 12)}
    other = {"LibriSpeech/dev-other/116/13/116-13-0000.flac": second_at(0.1)}
    corpus = fetched(LIBRISPEECH, server, tmp_path, clean | readers, other | readers)
    assert labels(corpus) == [("ls84", "11", "f"), ("ls84", "12", "f"), ("ls116", "13", "m")] and not corpus.held_out


def test_speech_commands_words_are_joined_by_speaker(server, tmp_path):
    files = {f"./{word}/0a2b400e_nohash_{at}.wav": second_at(0.25) for word in ("no", "yes") for at in range(4)}
    files |= {"./_unknown_/bed_0a2b400e_nohash_0.wav.wav": second_at(0.25), "./_silence_/0.wav": second_at(0.0)}
    files |= {f"./go/ffd2ba2f_nohash_{at}.wav": second_at(0.5) for at in range(3)}
    corpus = fetched(SPEECH_COMMANDS, server, tmp_path, files)
    assert labels(corpus) == [("sc0a2b400e", None, None)] * 2
    first, second = (recording.audio.read(16_000) for recording in corpus)
    assert (len(first), len(second)) == (80_000, 64_000)
    assert first[[15_999, 16_000, 24_000]] == pytest.approx([0, 0, 0.25], abs=1e-3)


def test_speechocean_gives_its_adults(server, tmp_path):
    files = {}
    for part, speaker, age, gender in (("train", "0001", 6, "m"), ("test", "0036", 21, "f")):
        path, utterance = f"WAVE/SPEAKER{speaker}/0{speaker}0011.WAV", f"0{speaker}0011"
        lists = {"wav.scp": f"{utterance}\t{path}", "utt2spk": f"{utterance} {speaker}"}
        lists |= {"spk2age": f"{speaker}\t{age}", "spk2gender": f"{speaker}\t{gender}"}
        files |= {f"speechocean762/{part}/{name}": f"{line}\n".encode() for name, line in lists.items()}
        files[f"speechocean762/{path}"] = second_at(0.1)
    corpus = fetched(SPEECHOCEAN, server, tmp_path, files)
    assert labels(corpus) == [("so0036", None, "f")] and len(corpus[0].audio.read(16_000)) == 16_000


def test_setup_downloads_at_most_a_gigabyte_over_https():
    archives = [archive for corpus in SETUP_CORPORA for archive in corpus.archives]
    assert sum(archive.size for archive in archives) < 1e9
    assert all(archive.url.startswith("https://") and len(bytes.fromhex(archive.sha256)) == 32 for archive in archives)
