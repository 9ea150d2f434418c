"""Workers that join late, leave, or lack the audio. They run in this process, on loopback."""

import threading
import time
from collections import Counter
from typing import NamedTuple

import dask
import pytest
from distributed import Client, LocalCluster, get_worker
from hypothesis import given
from hypothesis import strategies as st
from test_cache_safety import eventually
from test_resume import TINY

import earwitness as ew
from earwitness.runtime.cache import open_cache
from earwitness.runtime.errors import AudioError, ClusterError
from earwitness.runtime.placement import Placement
from earwitness.runtime.threads import check_not_cancelled
from earwitness.runtime.workers import running_on, workers

started, proceed = threading.Event(), threading.Event()


class Shard(NamedTuple):
    number: int


SHARDS = list(map(Shard, range(8)))


@pytest.fixture
def cluster(tmp_path):
    started.clear()
    proceed.clear()
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options |= {"processes": False, "protocol": "tcp", "local_directory": str(tmp_path / "dask"), "memory_limit": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        yield cluster
        proceed.set()


def resize(cluster, count):
    cluster.scale(count)
    assert eventually(lambda: len(cluster.scheduler.workers) == count)


def once_started(action):
    threading.Thread(target=lambda: started.wait(60) and action(), daemon=True).start()


def worker_name(shard, advance):
    return get_worker().name


def worker_names(shards, advance):
    return [get_worker().name] * len(shards)


def wait_for_another_worker(shard, advance):
    if get_worker().name == 0:
        started.set()
        assert proceed.wait(60)
    proceed.set()
    return get_worker().name


def test_a_worker_that_joins_during_a_pass_takes_its_share_and_keeps_it(cluster):
    once_started(lambda: resize(cluster, 2))
    with running_on(cluster.scheduler_address):
        first = list(workers().map(wait_for_another_worker, SHARDS, advance=int))
        assert first == [0] * 4 + [1] * 4
        assert list(workers().map(worker_name, SHARDS, advance=int)) == first
        assert workers().sum(worker_names, SHARDS, int) == first


def slow_on_one_worker(shard, advance):
    time.sleep(0.3 * (get_worker().name == 0))
    return get_worker().name


def test_an_idle_worker_does_not_steal_shards(cluster):
    resize(cluster, 2)
    stealing = cluster.scheduler.extensions["stealing"]
    with running_on(cluster.scheduler_address):
        names = []
        for name in workers().map(slow_on_one_worker, SHARDS, advance=int):
            cluster.loop.add_callback(stealing.balance)
            names.append(name)
    assert names in ([0, 1] * 4, [1, 0] * 4)


def never_end_on_one_worker(shards, advance):
    while get_worker().name == 0 and not proceed.wait(0.02):
        started.set()
        check_not_cancelled()
    return [get_worker().name]


def lose_first_worker(cluster):
    cluster.sync(cluster.workers[0].close, executor_wait=False)


@pytest.mark.parametrize("is_sum", [False, True])
def test_a_lost_worker_s_tasks_go_to_the_others(cluster, is_sum):
    resize(cluster, 2)
    once_started(lambda: lose_first_worker(cluster))
    with running_on(cluster.scheduler_address):
        if is_sum:
            assert workers().sum(never_end_on_one_worker, SHARDS, int) == [1, 1]
        else:
            assert list(workers().map(never_end_on_one_worker, SHARDS, advance=int)) == [[1]] * 8


def test_the_wait_with_no_worker_left_ends(cluster):
    once_started(lambda: lose_first_worker(cluster))
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "100ms"}),
        pytest.raises(ClusterError, match=r"has had no worker for 0\.1 s"),
        running_on(cluster.scheduler_address),
    ):
        list(workers().map(never_end_on_one_worker, SHARDS, advance=int))


def write_features(shard, cache, advance):
    with cache.writing("a.frames"):
        return cache.folder


def test_a_worker_removes_its_features_when_the_client_goes(cluster):
    with Client(cluster.scheduler_address) as client, running_on(client), open_cache(None) as cache:
        (folder,) = workers().map(write_features, SHARDS[:1], [cache], advance=int)
        assert (folder / "a.frames").exists()
        client.close()
        assert eventually(lambda: not folder.exists())


class Unmounted(ew.Audio):
    """This audio cannot be read by the first worker."""

    readers = (1, "caller")

    def blocks(self, rate):
        try:
            reader = get_worker().name
        except ValueError:
            reader = "caller"
        if reader not in self.readers:
            raise AudioError("a.wav: no such file")
        return super().blocks(rate)


class OnlyOnOneWorker(Unmounted):
    readers = (1,)


class Nowhere(Unmounted):
    readers = ()


def stored_as(kind, recordings):
    return [ew.Recording(r.id, kind(r.audio.source), r.speaker, r.session) for r in recordings]


@pytest.mark.parametrize(("kind", "reader"), [(Unmounted, "the calling process"), (OnlyOnOneWorker, "the worker")])
def test_a_worker_that_cannot_read_the_audio_is_an_error(cluster, training, kind, reader):
    resize(cluster, 2)
    with pytest.raises(ClusterError, match=rf"a\.wav: no such file on the worker tcp://\S+, but {reader}"):
        ew.train(stored_as(kind, training[:24]), recipe="baseline", settings=TINY, cluster=cluster.scheduler_address)


def test_only_audio_that_no_machine_can_read_may_be_skipped(cluster, system, testing):
    options = {"cluster": cluster.scheduler_address, "skip_unreadable": True}
    with pytest.raises(ClusterError, match="the calling process can read it"):
        system.embed(stored_as(Unmounted, testing[:2]), **options)
    resize(cluster, 2)
    embeddings = system.embed(stored_as(Nowhere, testing[:1]) + testing[1:2], **options)
    assert (embeddings.seconds > 0).tolist() == [False, True]


@given(st.lists(st.sets(st.sampled_from("abcdef"), min_size=1), min_size=1, max_size=6), st.integers(1, 40))
def test_shards_stay_balanced_and_change_partition_only_when_the_cluster_is_larger_than_ever(history, count):
    placement, most = Placement(), 0
    for live in history:
        before = dict(placement.partitions)
        placement.rebalance(live)
        placement.add(range(count))
        assert len(live) > most or placement.partitions == before
        most = max(most, len(live))
        loads, sizes = Counter(placement.workers.values()), Counter(placement.partitions.values())
        assert loads.keys() == live and len(placement.workers) == most
        assert max(loads.values()) - min(loads.values()) <= 1 and max(sizes.values()) - min(sizes.values()) <= 1
