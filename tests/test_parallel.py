import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

import earwitness as ew
from earwitness.runtime.threads import even_slices, map_recordings, map_shards, sum_shards


@given(st.integers(0, 500), st.integers(1, 60), st.integers(1, 8))
def test_slices_cover_everything_evenly(count, longest, multiple):
    parts = [range(count)[part] for part in even_slices(count, longest, multiple)]
    assert [item for part in parts for item in part] == list(range(count))
    assert all(0 < len(part) <= longest and abs(len(part) - len(parts[0])) <= 1 for part in parts)


def test_results_keep_their_order_and_maps_may_nest(monkeypatch):
    monkeypatch.setenv("EARWITNESS_THREADS", "3")
    totals = map_shards(lambda count: sum_shards(np.array, range(count + 1)), range(20))
    assert list(totals) == np.cumsum(range(20)).tolist()


def test_blas_is_held_to_one_thread_and_released_even_after_a_failure():
    def blas_threads(_=None):
        return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]

    assert set(sum_shards(blas_threads, [0])) <= {1}
    before = blas_threads()
    with pytest.raises(ZeroDivisionError):
        list(map_shards(lambda x: 1 / x, [1, 0, 2]))
    assert blas_threads() == before


@pytest.mark.parametrize("shards", [1, 2])
def test_scipy_is_not_imported_for_a_hold_but_is_held_once_it_is_loaded(shards):
    program = """if True:
        import sys
        import numpy as np
        from threadpoolctl import threadpool_info
        from earwitness.runtime import packed
        from earwitness.runtime.threads import map_shards

        def blas_threads():
            return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

        def factorise(_):
            packed.factorise(np.ones((1, 1)))
            return blas_threads()

        before = blas_threads()
        assert list(map_shards(abs, [-2])) == [2] and "scipy" not in sys.modules
        assert list(map_shards(factorise, sys.argv[1:])) == [{1}] * len(sys.argv[1:]) and "scipy.linalg" in sys.modules
        assert blas_threads() == before
        assert list(map_shards(lambda _: blas_threads(), [0, 1])) == [{1}, {1}]
    """
    threads = {"OPENBLAS_NUM_THREADS": "2", "EARWITNESS_THREADS": "2"}
    subprocess.run([sys.executable, "-c", program, *["shard"] * shards], env=os.environ | threads, check=True)


@pytest.mark.parametrize(
    ("name", "seconds", "end", "is_brief"),
    [("a.wav", 1, None, True), ("a.wav", 5, None, False), ("a.wav", 5, 1, True), ("a.ogg", 1, None, False)],
)
def test_only_brief_recordings_stay_on_one_thread(monkeypatch, tmp_path, name, seconds, end, is_brief):
    monkeypatch.setenv("EARWITNESS_THREADS", "2")
    soundfile.write(tmp_path / name, np.zeros(seconds * 16_000), 16_000)
    audio = [ew.Audio((np.zeros(16_000), 16_000))] * 99 + [ew.Audio(tmp_path / name, end=end)]
    for recordings in (audio, [ew.Recording(str(at), source) for at, source in enumerate(audio)]):
        results = list(map_recordings(lambda recording: (id(recording), threading.get_ident()), recordings))
        assert [identity for identity, _ in results] == list(map(id, recordings))
        assert {thread == threading.get_ident() for _, thread in results} == {is_brief}
