"""A real scheduler and two worker processes, on loopback."""

import json
import logging
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
from drawing import agreement, draw_tissue
from slide_files import tiff

import pathcli

distributed = pytest.importorskip("distributed")
from pathcli.cohort import cluster, runner  # noqa: E402
from pathcli.cohort.job import Job  # noqa: E402


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit=0, **options
        ) as own,
        distributed.Client(own, set_as_default=False) as client,
    ):
        yield client


def in_threads():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    return distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", **options
    )


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def under_way():
    """The overview of these slides takes under 20 kB, so a larger journal holds tiles."""
    return any(own.stat().st_size > 30_000 for own in Path().glob("out/.pathcli-*/[0-9a-f]*"))


def long_slide(name, seed=0):
    return tiff(name, draw_tissue(6000, 150, seed, spacing=16)[0])


def test_slides_are_shared_out_and_a_killed_workers_slide_is_finished(client, model):
    slides = [long_slide(f"s{seed}.tif", seed) for seed in range(2)]
    address = client.scheduler.address
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(pathcli.detect_to_files, [*slides, "x.svs"], "out", scheduler=address)
        wait_until(under_way)
        busy = client.run(lambda dask_worker: dask_worker.state.executing_count and os.getpid())
        assert all(busy.values())
        os.kill(max(busy.values()), signal.SIGKILL)
        reports = running.result(200)
    assert [(r["input"], r["status"]) for r in reports][1:] == [
        ("s1.tif", "ok"),
        ("x.svs", "failed"),
    ]
    for slide in slides:
        features = json.loads(Path("out", f"{slide.stem}.geojson").read_text())["features"]
        found = pd.DataFrame([own["geometry"]["coordinates"] for own in features], columns=[*"xy"])
        assert agreement(found, pathcli.detect(slide, model=model), radius=0.1) > 0.999
    assert len(pd.read_csv("out/summary.csv")) == 3 and not list(Path().rglob(".*"))
    assert all(report["skipped"] for report in pathcli.detect_to_files(slides, "out"))


def test_only_the_slide_that_kills_its_workers_fails(slide, monkeypatch):
    """Dask blames every slide that a dead worker held. Here the first try of each is blamed."""
    slides = [slide, tiff("killer.tif", draw_tissue(64, 64)[0])]
    tries, outcome = [], cluster._outcome

    def blaming(future, path):
        tries.append(path.name)
        if tries.count(path.name) == 1 or path.name == "killer.tif":
            future = Mock(result=Mock(side_effect=distributed.KilledWorker(path.name, None, 3)))
        return outcome(future, path)

    monkeypatch.setattr(cluster, "_outcome", blaming)
    with in_threads() as own:
        good, bad = pathcli.detect_to_files(slides, "out", scheduler=own.scheduler_address)
    assert good["nuclei"] > 10 and "died" in bad["error"]


def test_the_run_ends_when_the_last_worker_has_left(slide, monkeypatch):
    monkeypatch.setattr(cluster, "NO_WORKER_SECONDS", 0.5)
    started, leave = threading.Event(), threading.Event()
    monkeypatch.setattr(Job, "run", lambda *_: started.set() or leave.wait(60))
    with in_threads() as own, ThreadPoolExecutor(1) as pool:
        running = pool.submit(pathcli.detect_to_files, slide, scheduler=own.scheduler_address)
        started.wait(60)
        time.sleep(0.5)
        own.sync(own.scheduler.remove_worker, own.workers[0].address, stimulus_id="test")
        (report,) = running.result(30)
        leave.set()
    assert "no worker left" in report["error"]


def test_the_manuals_slurm_cluster_can_be_set_up():
    from dask_jobqueue.slurm import SLURMJob

    job = SLURMJob(cores=8, processes=8, memory="16GB", walltime="08:00:00")
    assert "--nworkers 8" in job.job_script()


def test_subtype_with_a_model_folder_given_by_a_relative_path(cli, client, crowding, slide):
    model = os.path.relpath(crowding.model)
    address = client.scheduler.address
    run = cli("subtype", slide, "--model", model, "--out", "calls.csv", "--scheduler", address)
    assert run.status == 0
    expected = pathcli.subtype(slide, model=model)["probabilities"]["sparse"]
    assert pd.read_csv("calls.csv")["p_sparse"][0] == pytest.approx(expected, abs=1e-3)


def test_workers_stop_when_the_command_is_stopped(client):
    def interrupt(*_):
        wait_until(under_way)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        address = client.scheduler.address
        pathcli.detect_to_files(long_slide("s.tif"), "out", scheduler=address, progress=interrupt)
    wait_until(lambda: not list(Path().glob("out/*.lock")))
    assert under_way() and not Path("out/s.geojson").exists()


def test_each_gpu_gets_a_worker(slide, monkeypatch):
    asked, run = [], cluster.run_on_cluster

    def on_cpus(job, slides, scheduler, devices, progress):
        asked.extend(devices)
        return run(job, slides, scheduler, ["cpu"] * len(devices), progress)

    monkeypatch.setattr(runner, "usable_gpus", lambda: (f"cuda:{n}" for n in range(3)))
    monkeypatch.setattr(cluster, "run_on_cluster", on_cpus)
    reports = pathcli.detect_to_files([slide, tiff("b.tif", draw_tissue(64, 64)[0])], all_gpus=True)
    assert asked == ["cuda:0", "cuda:1"] and [report["nuclei"] > 0 for report in reports] == [1, 1]


def test_a_scheduler_that_does_not_answer_is_a_wrong_call(cli, slide, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        run = cli("detect", slide, "--scheduler", f"127.0.0.1:{silent.getsockname()[1]}")
    assert run.status == 2 and "cannot reach" in run.err
