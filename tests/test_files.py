import numpy as np
import pytest
import safetensors.numpy

import earwitness as ew
from earwitness.runtime.errors import ModelError
from earwitness.runtime.files import atomic_write


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "scores").write_text("old")
    path.chmod(0o600)
    with pytest.raises(ew.EarwitnessError, match=r"scores: cannot be written \(No space"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]
    with atomic_write(path) as file:
        file.write(b"new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"RIFF....WAVE", "is a recording"), (b"SQLite format 3\0", "is a database")]
)
def test_recordings_and_databases_are_never_replaced(tmp_path, content, cause):
    (path := tmp_path / "scores").write_bytes(content)
    with pytest.raises(ew.EarwitnessError, match=cause), atomic_write(path):
        pass
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda whole: whole[: len(whole) // 2], "cut short"),
        (lambda whole: b"", "not a model file"),
        (lambda whole: b"\xff" * 8 + whole[8:], "not a model file"),
        (lambda whole: whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
        (lambda whole: whole.replace(b"hamming", b"hanning"), "checksum"),
        (lambda whole: whole.replace(b'"format_version":"2"', b'"format_version":"9"'), "newer earwitness"),
        (lambda whole: safetensors.numpy.save({"weight": np.ones(3)}), "not an earwitness model"),
    ],
)
def test_spoiled_models_get_one_clear_error(tmp_path, files, spoil, cause):
    (tmp_path / "spoiled").write_bytes(spoil((files / "model.safetensors").read_bytes()))
    with pytest.raises(ModelError, match=f"spoiled: .*{cause}"):
        ew.load(tmp_path / "spoiled")


def test_embeddings_read_back_whole(tmp_path, system, testing):
    embeddings = system.embed(testing[:3], covariances=True)
    embeddings.save(tmp_path / "a.npz")
    np.testing.assert_equal(
        vars(ew.read_embeddings(tmp_path / "a.npz")), vars(embeddings.replace(origin=str(tmp_path / "a.npz")))
    )
    assert {"ids", "embeddings", "speakers", "seconds"} <= set(np.load(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"ids": ["a"]}, "no array named embeddings"),
        ({"ids": ["a", "a"], "embeddings": np.ones((2, 3))}, "stand twice: a"),
        ({"ids": ["a"], "embeddings": np.ones((2, 3))}, "2 vectors, but ids"),
        ({"ids": ["a"], "embeddings": np.ones(3)}, "shape"),
        ({"ids": ["a"], "embeddings": [[np.nan]]}, "not finite"),
        ({"ids": np.array(["a"], object), "embeddings": [[1.0]]}, "numbers and text"),
        ({"ids": ["a"], "embeddings": [[1.0]], "format_version": 9}, "newer earwitness"),
    ],
)
def test_bad_embeddings(tmp_path, arrays, cause):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ModelError, match=rf"bad\.npz: .*{cause}"):
        ew.read_embeddings(tmp_path / "bad.npz")
