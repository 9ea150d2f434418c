"""Whatever a file holds, each of our parsers gives a value or an `EarwitnessError`."""

import io
import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import earwitness as ew
from earwitness.audio.htk import read_htk
from earwitness.cli import options
from earwitness.data.kaldi.archives import entries_of
from earwitness.data.kaldi.matrices import encoded
from earwitness.data.spoof_keys import read_labels
from earwitness.data.trials import read_enrolment, read_protocol

MATRIX = np.arange(30.0).reshape(10, 3)
PIECES = [
    *b"\0 \t\n\r,;\"'|[]:#=\xff-.09e",
    *b"nan inf -1 1e999 target spoof bonafide path model score f a b".split(),
    b"9" * 30,
    b"\xef\xbb\xbf",
]


def in_archive(path):
    return [entry.read() for _, entry in entries_of(path)]


def of_directory(path):
    if path.name != "wav.scp":
        (path.parent / "wav.scp").write_text("r x.wav\n")
    return ew.read_corpus(path.parent)


def npz():
    np.savez(file := io.BytesIO(), ids=["a", "b"], embeddings=MATRIX[:2], seconds=[1, 2])
    return file.getvalue()


# The file's name, its reader, and valid content to spoil.
CASES = {
    "manifest": (
        "m.csv",
        ew.read_corpus,
        b"id,path,start,end,channel,speaker,attack\na,x.wav,0,1.5,1,s,\nb,y.wav,,,,s,S1\n",
    ),
    "trials": ("t", ew.read_trials, b"m a target bonafide\nm b spoof S1\nn a nontarget bonafide\n"),
    "nist": ("t", ew.read_trials, b"1 f x a\n1 f x b\n"),
    "enrolment": ("e", read_enrolment, b"m a b\nn c,d\n"),
    "scores": ("s", ew.evaluate, b"m a 1.5 target\nm b -2 nontarget\nm c 0 spoof\n"),
    "headed scores": ("s", ew.evaluate, b"id\tscore\tkey\tattack\na\t1\tbonafide\t-\nb\t0\tspoof\tA\n"),
    "labels": ("k", read_labels, b"s a - - bonafide\ns b - A01 spoof\n"),
    "protocol": ("k", read_protocol, b"s a F - bonafide\ns b F A01 spoof\n"),
    "recipe": (
        "r.toml",
        ew.load_recipe,
        b'base = "baseline"\nubm.components = 9\n[streams.b.features]\nkind = "lfcc"\n',
    ),
    "wav.scp": ("wav.scp", of_directory, b"a x.wav\nb sph2pipe -f wav -c 1 -t 0:2 'y z' |\n"),
    "segments": ("segments", of_directory, b"u r 0 1.5\nv r 2 -1 1\n"),
    "utt2spk": ("utt2spk", of_directory, b"r s\n"),
    "scp": ("f.scp", in_archive, b"a m.ark:2[0:1,:]\n"),
    **{
        f"{kind} ark": ("f.ark", in_archive, b"a " + encoded(MATRIX, kind) + b"b " + encoded(MATRIX[:2], kind))
        for kind in ("binary", "text", "compressed")
    },
    "vectors": ("v.ark", ew.read_embeddings, b"a " + encoded(MATRIX[0], "binary") + b"b " + encoded(MATRIX[1], "text")),
    "plda": ("plda", ew.import_plda, b"<Plda> [ 0 1 ]\n [\n 1 0\n 2 1 ]\n [ 3 1 ]\n</Plda>"),
    "htk": ("f.htk", read_htk, struct.pack(">iiHH", 5, 100_000, 4, 0o2006) + np.ones(5, ">f4").tobytes()),
    "npz": ("e.npz", ew.read_embeddings, npz()),
}


@st.composite
def spoiled(draw, content):
    """Replace some ranges of `content` by tokens of these formats, or by arbitrary bytes."""
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(content)))
        piece = draw(st.sampled_from(PIECES) | st.binary(max_size=6))
        end = start + draw(st.sampled_from([0, 1, 1, 4, len(content)]))
        content = content[:start] + (bytes([piece]) if isinstance(piece, int) else piece) + content[end:]
    return content


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=120)
@given(st.data())
def test_any_content_gives_a_value_or_an_earwitness_error(tmp_path, case, data):
    name, read, valid = CASES[case]
    content = data.draw(spoiled(valid))
    (tmp_path / name).write_bytes(content)
    (tmp_path / "m.ark").write_bytes(b"a " + encoded(MATRIX, "binary"))
    try:
        assert read(tmp_path / name) is not None
    except ew.EarwitnessError as error:
        assert content != valid and (str(tmp_path) in str(error) or case == "scp")


@given(st.text("ab.@-:019 ", max_size=12))
def test_any_span_on_the_command_line(text):
    with suppress(ew.EarwitnessError):
        audio = options.audio(f"x{text}", None)
        assert f"x{text}".startswith(str(audio.source))
