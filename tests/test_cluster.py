"""A real scheduler and workers on loopback. Each worker has a temporary folder of its own, as if on its own machine."""

import ipaddress
import os
import signal
import socket
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import SMALL
from distributed import Client, LocalCluster, WorkerPlugin, get_worker
from test_encoders import NEURAL, spectrum

import earwitness as ew
from earwitness.runtime.cluster import Cluster
from earwitness.runtime.workers import running_on, workers


class OwnDisk(WorkerPlugin):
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
        client.register_plugin(OwnDisk(str(disks)))
        yield client


def trained(files, client):
    return ew.train(files / "train", recipe="baseline", settings=SMALL, cluster=client)


@pytest.fixture(scope="module")
def clustered(files, client):
    return trained(files, client)


def test_two_workers_give_the_one_process_model(files, clustered, testing, protocol, disks):
    ours, alone = (each.score(testing, *protocol) for each in (clustered, trained(files, None)))
    np.testing.assert_allclose(ours.values, alone.values, atol=0.01)
    assert ew.evaluate(ours).eer == pytest.approx(ew.evaluate(alone).eer)
    assert not list(disks.glob("*/*"))


def test_files_stay_with_the_workers_and_a_killed_one_changes_nothing(
    files, client, clustered, disks, monkeypatch, tmp_path
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    submit, sums, held = Cluster._submit, [], []

    def submit_and_kill(self, shared, arguments, number, threads):
        future = submit(self, shared, arguments, number, threads)
        sums.extend([future] * (not threads))
        if len(sums) == 4 and not held:  # in the second iteration of the subspace
            held.extend(len(list(disk.glob("*/*.statistics"))) for disk in disks.iterdir())
            assert not list(tmp_path.iterdir())
            os.kill(max(client.run(os.getpid).values()), signal.SIGKILL)
        return future

    monkeypatch.setattr(Cluster, "_submit", submit_and_kill)
    assert trained(files, client).fingerprint == clustered.fingerprint
    assert len(held) == 2 and min(held) > 0
    client.wait_for_workers(2, timeout=60)


class Counted:
    """Counts how often it reaches a worker."""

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
        np.testing.assert_allclose(*(np.loadtxt(tmp_path / each, usecols=-1) for each in ("alone", name)), atol=1e-3)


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
            training[:72],
            training_spoofs[:30],
            extractor=lambda x: spectrum(x),
            settings=NEURAL | {"augmentation.sounds": 16},
            cluster=cluster,
        )
        study = ew.study_duration(system, ew.Protocol.read(testing, *protocol), [1], resamples=10, cluster=cluster)
        assert system.detector and system.gate
        return np.r_[system.score(testing, *protocol, cluster=cluster).values, study.table["eer"]]

    np.testing.assert_allclose(results(client), results(None), atol=1e-3)


def test_a_local_cluster_listens_on_loopback_alone_and_is_closed(monkeypatch):
    monkeypatch.setenv("EARWITNESS_THREADS", "1")

    def listening():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {each.laddr for own in processes for each in own.net_connections() if each.status == "LISTEN"}

    before = listening()
    with running_on("local"):
        ports = listening() - before
    assert len(ports) >= 3 and all(ipaddress.ip_address(each.ip).is_loopback for each in ports)
    assert listening() == before


def test_no_scheduler_is_one_line(run, files, tmp_path, monkeypatch):
    monkeypatch.setattr("earwitness.runtime.cluster._CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        status, _, err = run("embed", files / "eval", "--out", tmp_path / "a.npz", "--cluster", address)
    assert (status, err.count("\n")) == (2, 1) and f"cluster {address}: no Dask scheduler" in err
