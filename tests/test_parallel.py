import threading
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_info

from earwitness.runtime import threads as parallel
from earwitness.runtime.threads import even_slices, map_shards, sum_shards


@given(st.integers(0, 500), st.integers(1, 60), st.integers(1, 8))
def test_slices_cover_everything_evenly(count, longest, multiple):
    parts = [range(count)[part] for part in even_slices(count, longest, multiple)]
    assert [item for part in parts for item in part] == list(range(count))
    assert all(0 < len(part) <= longest and abs(len(part) - len(parts[0])) <= 1 for part in parts)


def test_results_keep_their_order_and_maps_may_nest(monkeypatch):
    monkeypatch.setenv("EARWITNESS_THREADS", "3")
    sums = map_shards(lambda count: sum_shards(np.array, range(count + 1)), range(20))
    assert list(sums) == np.cumsum(range(20)).tolist()


def test_blas_is_held_to_one_thread_and_released_even_after_a_failure():
    def blas_threads(_=None):
        return [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]

    assert set(sum_shards(blas_threads, [0])) <= {1}
    before = blas_threads()
    with pytest.raises(ZeroDivisionError):
        list(map_shards(lambda x: 1 / x, [1, 0, 2]))
    assert blas_threads() == before


@pytest.mark.parametrize("seconds", [0, 0.01])
def test_only_brief_recordings_stay_on_one_thread(monkeypatch, seconds):
    monkeypatch.setenv("EARWITNESS_THREADS", "2")
    monkeypatch.setattr(parallel, "time", SimpleNamespace(perf_counter=count(0, seconds).__next__))
    order, threads = zip(*parallel.map_recordings(lambda at: (at, threading.get_ident()), range(1500)), strict=True)
    assert order == tuple(range(1500)) and (threads[-1] == threading.get_ident()) == (not seconds)
