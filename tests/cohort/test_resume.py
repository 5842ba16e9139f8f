"""Real processes, killed or starved of disk while they work."""

import io
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from drawing import draw_tissue
from slide_files import tiff

import pathcli
from pathcli.cli.main import main
from pathcli.runtime.journal import Journal
from pathcli.slides import tiles

# Children are forked from a process that has imported torch, so each starts at once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pathcli.api.to_files", "pytest"])


def command(folder, arguments, limits):
    os.chdir(folder)
    tiles.TILE_PX = 96
    for kind, most in limits.items():
        resource.setrlimit(kind, (most, most))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["pathcli", *arguments.split(), "--quiet"]
    main()


def start(arguments, limits=()):
    process = PROCESSES.Process(target=command, args=(Path.cwd(), arguments, dict(limits)))
    process.start()
    return process


def finish(arguments, limits=()):
    process = start(arguments, limits)
    process.join(120)
    return process.exitcode


def kept_bytes():
    return sum(path.stat().st_size for path in Path().glob("out/.pathcli-*/[0-9a-f]*"))


def wait_for_work(process):
    before = kept_bytes()
    while process.is_alive() and kept_bytes() <= before + 12_000:
        time.sleep(0.005)


@pytest.fixture
def tissue():
    return tiff("s.tif", draw_tissue(640, 640)[0], tile=(128, 128))


def test_twenty_kills_damage_nothing_and_change_no_nucleus(tissue):
    assert finish("detect s.tif --out whole --threshold 0.9") == 0
    earlier = Path("whole/s.geojson").read_bytes()
    Path("whole").rename("out")
    assert finish("detect s.tif --out whole", {resource.RLIMIT_NOFILE: 64}) == 0
    whole, rng, kills = Path("whole/s.geojson").read_bytes(), np.random.default_rng(0), 0
    while kills < 20:
        process = start("detect s.tif --out out --force")
        process.join(rng.uniform(0.05, 0.9))
        process.kill()
        process.join()
        kills += process.exitcode == -signal.SIGKILL
        assert Path("out/s.geojson").read_bytes() in (earlier, whole)
        assert json.loads(Path("out/s.run.json").read_text())["status"] == "ok"
        assert len(pd.read_csv("out/summary.csv")) == 1
    assert finish("detect s.tif --out out") == 0
    assert Path("out/s.geojson").read_bytes() == whole != earlier
    assert sorted(p.name for p in Path("out").iterdir()) == [
        "s.geojson",
        "s.run.json",
        "summary.csv",
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_at_once_and_keeps_its_work(tissue, number, capfd):
    process = start("detect s.tif --out out")
    wait_for_work(process)
    os.kill(process.pid, number)
    process.join(5)
    assert process.exitcode == 128 + number and kept_bytes() > 12_000
    assert not list(Path().glob("out/[!.]*")) and not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("room", [7_500, 50_000])
def test_a_full_disk_leaves_the_earlier_result_and_the_work_done(tissue, room):
    tiff("s.tif", draw_tissue(640, 400)[0])
    assert finish("detect s.tif --out out") == 0
    whole = Path("out/s.geojson").read_bytes()
    assert finish("detect s.tif --out out --force", {resource.RLIMIT_FSIZE: room}) == 1
    assert Path("out/s.geojson").read_bytes() == whole
    assert "cannot write" in pd.read_csv("out/summary.csv")["error"][0] and kept_bytes()
    assert finish("detect s.tif --out out --force") == 0
    assert Path("out/s.geojson").read_bytes() == whole and not list(Path().rglob(".*"))


class Interrupter:
    """A `progress` that stops a run at a step of a task, and notes where each task began."""

    def __init__(self, task="", step=-1):
        self.stop, self.began = (task, step), {}

    def __call__(self, task, done, total):
        self.began.setdefault(task, done)
        if (task, done) == self.stop:
            raise KeyboardInterrupt


@pytest.mark.parametrize("task", ["s.tif", "s.tif, windows"])
@pytest.mark.parametrize("out", ["out", "out/calls.csv"])
def test_subtype_continues_from_the_step_where_it_stopped(crowding, monkeypatch, task, out):
    monkeypatch.setattr(tiles, "TILE_PX", 96)
    slide, model = tiff("s.tif", draw_tissue(260, 60)[0]), pathcli.load_model(crowding.model)
    with pytest.raises(KeyboardInterrupt):
        pathcli.subtype_to_files(slide, out, model=model, progress=Interrupter(task, 1))
    (report,) = pathcli.subtype_to_files(slide, out, model=model, progress=(seen := Interrupter()))
    assert seen.began[task] == 1 and not list(Path().rglob(".*"))
    assert report.items() >= pathcli.subtype(slide, model=model).items()


def test_work_from_other_settings_is_not_mixed_in(slide, model, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_PX", 96)
    with pytest.raises(KeyboardInterrupt):
        pathcli.detect_to_files(slide, threshold=0.99, progress=Interrupter(slide.name, 3))
    (report,) = pathcli.detect_to_files(slide, progress=(seen := Interrupter()))
    assert seen.began[slide.name] == 0 and report["nuclei"] == len(pathcli.detect(slide))
    assert not list(Path().glob(".*"))


def test_a_journal_cut_or_spoilt_anywhere_gives_the_same_steps():
    def run(file):
        def work(rest):
            return ({"n": np.arange(n)} for n in rest)

        journal = Journal(file=file)
        steps = [*journal.steps("", [3, 0, 5], work), *journal.steps("", [2, 7], work)]
        return [step["n"].tolist() for step in steps]

    expected = run(whole := io.BytesIO())
    data = whole.getvalue()
    for end in range(len(data)):
        for tail in (b"", bytes(50), b"\xff" + data[end + 1 :]):
            assert run(file := io.BytesIO(data[:end] + tail)) == expected
            assert run(io.BytesIO(file.getvalue())) == expected


def test_work_outlives_a_slide_that_is_briefly_missing(slide, model, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_PX", 96)
    with pytest.raises(KeyboardInterrupt):
        pathcli.detect_to_files(slide, model=model, progress=Interrupter(slide.name, 3))
    away = slide.rename("away")
    assert "does not exist" in pathcli.detect_to_files(slide, model=model)[0]["error"]
    pathcli.detect_to_files(away.rename(slide), model=model, progress=(seen := Interrupter()))
    assert seen.began[slide.name] == 3
