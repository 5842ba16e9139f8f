"""A real scheduler and two worker processes, on loopback."""

import json
import logging
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from drawing import agreement, draw_tissue
from slide_files import tiff

import pathcli

distributed = pytest.importorskip("distributed")
from pathcli.cohort import cluster, runner  # noqa: E402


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
