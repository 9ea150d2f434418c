"""Training counts every recording that it skips, and stops if they are more than a small share of any corpus."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import spoofs_of
from test_resume import TINY

import earwitness as ew


def unreadable(count, speaker="z", **labels):
    return [ew.Recording(f"{speaker}{at}", ew.Audio(b"not audio %d" % at), speaker, **labels) for at in range(count)]


def trained(*data, settings=(), **options):
    return ew.train(*data, recipe="baseline", settings=TINY | {"calibration.folds": 0} | dict(settings), **options)


def test_a_shard_with_nothing_usable_is_counted(training):
    recordings = [replace(recording, speaker="ab"[at // 16]) for at, recording in enumerate(training[:32])]
    provenance = trained(recordings + unreadable(2)).provenance  # each speaker has a shard
    assert (provenance.recordings, provenance.skipped) == (32, 2)


def test_too_many_unreadable_or_silent_recordings_are_an_error(training):
    silent = [ew.Recording(f"hush{at}", ew.Audio((np.zeros(8000), 8000)), "z") for at in range(3)]
    for unusable, cause in ((unreadable(3), "is not audio"), (silent, "has no speech")):
        with pytest.raises(ew.EarwitnessError, match=rf"3 of 15 recordings cannot be read .* at most 10% .*{cause}"):
            trained(training[:12] + unusable)


@pytest.mark.parametrize("is_held_out", [False, True])
def test_a_large_corpus_does_not_hide_the_loss_of_a_small_one(training, tmp_path, is_held_out):
    (tmp_path / "z").mkdir()
    for at in range(3):
        (tmp_path / "z" / f"{at}.wav").write_text("not audio")
    with pytest.raises(ew.EarwitnessError, match=f"{tmp_path}: 3 of 3 recordings"):
        trained(training[:36], held_out=[tmp_path]) if is_held_out else trained(training[:36], tmp_path)


@pytest.mark.parametrize("detector", ["gmm", "excitation"])
def test_a_detector_s_recordings_count_too(training, detector):
    settings = {"spoofing.detector": detector, "spoofing.verifier": "none"}
    spoofs = spoofs_of(training[:21])
    provenance = trained(training[:21], spoofs + unreadable(2, attack="S1"), settings=settings).provenance
    assert (provenance.recordings, provenance.skipped) == (42, 2)
    with pytest.raises(ew.EarwitnessError, match="20 of 20 recordings"):
        trained(training[:21], unreadable(20, attack="S1"), settings=settings)
