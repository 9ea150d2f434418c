"""Run a real scheduler and workers on loopback, with a temporary folder for each worker as if on its own machine."""

import ipaddress
import os
import signal
import socket
import tempfile
from functools import partial
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from conftest import SMALL
from distributed import Client, Future, LocalCluster, WorkerPlugin, get_worker
from test_encoders import NEURAL, spectrum

import earwitness as ew
from earwitness.runtime.workers import running_on, workers


class SeparateDisk(WorkerPlugin):
    def __init__(self, root):
        self.root = root

    def setup(self, worker):
        tempfile.tempdir = tempfile.mkdtemp(dir=self.root)


@pytest.fixture(scope="module")
def disks(tmp_path_factory):
    return tmp_path_factory.mktemp("disks")


@pytest.fixture(scope="module")
def client(disks, tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options |= {
        "local_directory": str(tmp_path_factory.mktemp("dask")),
        "env": {"PYTHONPATH": str(Path(__file__).parent)},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        client.register_plugin(SeparateDisk(str(disks)))
        yield client


def trained(files, client):
    return ew.train(files / "train", recipe="baseline", settings=SMALL, cluster=client)


@pytest.fixture(scope="module")
def clustered(files, client):
    return trained(files, client)


def test_two_workers_give_the_one_process_model(files, clustered, testing, protocol, disks):
    ours, alone = (model.score(testing, *protocol) for model in (clustered, trained(files, None)))
    np.testing.assert_allclose(ours.values, alone.values, atol=0.01)
    assert ew.evaluate(ours).eer == pytest.approx(ew.evaluate(alone).eer)
    assert not list(disks.glob("*/*"))


def test_files_stay_with_the_workers_and_a_killed_one_changes_nothing(
    files, client, clustered, disks, monkeypatch, tmp_path
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    submit, reductions, file_counts = client.submit, [], []

    def submit_and_kill(function, *arguments, **options):
        future = submit(function, *arguments, **options)
        if all(isinstance(argument, Future) for argument in arguments):  # it adds up the two workers' results
            reductions.append(future.key)
            if len(reductions) == 2:  # in the second iteration of the subspace
                file_counts.extend(len(list(disk.glob("*/*.statistics"))) for disk in disks.iterdir())
                assert not list(tmp_path.iterdir())
                os.kill(max(client.run(os.getpid).values()), signal.SIGKILL)
        return future

    monkeypatch.setattr(client, "submit", submit_and_kill)
    assert trained(files, client).fingerprint == clustered.fingerprint
    assert len(file_counts) == 2 and min(file_counts) > 0
    client.wait_for_workers(2, timeout=60)


class Counted:
    """This object counts how often it is unpickled on a worker."""

    arrivals = 0

    def __reduce__(self):
        return arrive, ()


def arrive():
    Counted.arrivals += 1
    return Counted()


def where(_, shards, advance):
    advance(len(shards))
    return [(get_worker().address, shards, Counted.arrivals)]


def test_a_sum_sends_the_model_once_and_each_shard_to_the_same_worker(client):
    steps = []
    with running_on(client):
        first, second = (workers().sum(partial(where, Counted()), range(7), steps.append) for _ in range(2))
    assert [shards for _, shards, _ in first] == [[0, 2, 4, 6], [1, 3, 5]]
    assert len({address for address, _, _ in first}) == 2
    assert second == [(address, shards, arrivals + 1) for address, shards, arrivals in first]
    assert steps == [7, 7]


def test_embedding_scoring_and_detecting_take_an_address_and_relative_paths(run, files, client, monkeypatch, tmp_path):
    monkeypatch.chdir(files)
    for name, command in {
        "score": "score eval --trials trials.txt --enroll enroll.txt",
        "detect": "detect eval",
    }.items():
        for out, options in (("alone", []), (name, ["--cluster", client.scheduler.address])):
            status, _, err = run(*command.split(), "--out", tmp_path / out, *options)
            assert status == 0, err
        np.testing.assert_allclose(*(np.loadtxt(tmp_path / out, usecols=-1) for out in ("alone", name)), atol=1e-3)


def test_errors_and_notes_come_back(system, client, testing, tmp_path, caplog):
    (tmp_path / "bad.wav").write_text("not audio")
    data = [*testing[:3], tmp_path / "bad.wav"]
    with pytest.raises(ew.EarwitnessError, match=r"bad\.wav: is not audio"):
        system.embed(data, cluster=client)
    embeddings = system.embed(data, cluster=client, skip_unreadable=True)
    assert "taken as having no speech" in caplog.text
    np.testing.assert_allclose(embeddings.vectors[:3], system.embed(testing[:3]).vectors, atol=1e-4)


def test_an_encoder_a_detector_and_a_study_travel(client, training, training_spoofs, testing, protocol):
    def results(cluster):
        system = ew.train(
            training[:72], training_spoofs[:30], extractor=lambda x: spectrum(x), settings=NEURAL, cluster=cluster
        )
        study = ew.study_duration(system, ew.Protocol.read(testing, *protocol), [1], resamples=10, cluster=cluster)
        assert system.model.detector
        return np.r_[system.score(testing, *protocol, cluster=cluster).values, study.table["eer"]]

    np.testing.assert_allclose(results(client), results(None), atol=1e-3)


def test_a_local_cluster_listens_on_loopback_alone_and_is_closed(monkeypatch):
    monkeypatch.setenv("EARWITNESS_THREADS", "1")

    def listening():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {link.laddr for process in processes for link in process.net_connections() if link.status == "LISTEN"}

    before = listening()
    with running_on("local"):
        ports = listening() - before
    assert len(ports) >= 3 and all(ipaddress.ip_address(port.ip).is_loopback for port in ports)
    assert listening() == before


def trim_threshold(shard, advance):
    return os.environ.get("MALLOC_TRIM_THRESHOLD_")


def test_local_workers_leave_the_allocator_at_its_defaults(monkeypatch):
    monkeypatch.setenv("EARWITNESS_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)  # any other Dask cluster leaves it in this process
    with running_on("local"):
        assert list(workers().map(trim_threshold, [0], advance=int)) == [None]


def test_no_scheduler_is_one_line(run, files, tmp_path):
    with dask.config.set({"distributed.comm.timeouts.connect": "200ms"}), socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        status, _, err = run("embed", files / "eval", "--out", tmp_path / "a.npz", "--cluster", address)
    assert (status, err.count("\n")) == (2, 1) and f"cluster {address}: no Dask scheduler" in err
