"""pathcli replaces only what it wrote and nobody has changed, or what --out names."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from drawing import draw_tissue, write_set
from slide_files import tiff

import pathcli
from pathcli.formats import records


def edit_a_class(path):
    """In the middle of the file, keeping its size and its date."""
    data, status = Path(path).read_bytes(), Path(path).stat()
    at = data.index(b'"name":"', len(data) // 2) + 8
    Path(path).write_bytes(edited := data[:at] + b"X" + data[at + 1 :])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return edited


@pytest.mark.parametrize("change", [{}, {"force": True}, {"threshold": 0.5}, {"outlines": True}])
def test_an_edited_result_is_kept_with_its_row(slide, model, change):
    (first,) = pathcli.detect_to_files(slide, "out", model=model)
    edited = edit_a_class("out/slide.geojson")
    (report,) = pathcli.detect_to_files(slide, "out", model=model, **change)
    assert "has been changed" in report["error"]
    assert Path("out/slide.geojson").read_bytes() == edited
    row = pd.read_csv("out/summary.csv").iloc[0]
    assert (row["status"], row["nuclei"]) == ("failed", first["nuclei"])
    Path("out/slide.geojson").rename("mine.geojson")
    pathcli.detect_to_files(slide, "out", model=model, **change)
    assert pd.read_csv("out/summary.csv")["error"].isna().all()


def test_an_edit_far_from_both_ends_of_a_large_result_is_kept(model):
    slide = tiff("s.tif", draw_tissue(400, 400, spacing=12)[0])
    pathcli.detect_to_files(slide, model=model)
    edited = edit_a_class("s.geojson")
    assert len(edited) > 200_000
    assert pathcli.detect_to_files(slide, model=model, force=True)[0]["status"] == "failed"
    assert Path("s.geojson").read_bytes() == edited


def test_an_edit_made_while_the_slide_is_being_done_again_is_kept(slide, model):
    pathcli.detect_to_files(slide, model=model)

    def edit(*_):
        Path("slide.geojson").write_text("mine")

    (report,) = pathcli.detect_to_files(slide, model=model, force=True, progress=edit)
    assert report["status"] == "failed" and Path("slide.geojson").read_text() == "mine"


@pytest.mark.parametrize("out", ["out", "out/slide.geojson"])
def test_a_note_added_to_a_record_is_kept(slide, model, out):
    pathcli.detect_to_files(slide, out, model=model)
    record = Path("out/slide.run.json")
    record.write_text(text := json.dumps(json.loads(record.read_text()) | {"checked": "yes"}))
    assert pathcli.detect_to_files(slide, out, model=model)[0]["skipped"]
    assert "run.json" in pathcli.detect_to_files(slide, out, model=model, force=True)[0]["error"]
    assert record.read_text() == text


def test_a_marked_preview_is_neither_replaced_nor_removed(slide, model):
    Path("slide.preview.png").write_text("mine")
    assert "preview" in pathcli.detect_to_files(slide, model=model, preview=True)[0]["error"]
    Path("slide.preview.png").unlink()
    pathcli.detect_to_files(slide, model=model, preview=True)
    Path("slide.preview.png").write_text("marked")
    assert pathcli.detect_to_files(slide, model=model, force=True)[0]["status"] == "ok"
    assert Path("slide.preview.png").read_text() == "marked"


def test_a_marked_preview_without_a_record_is_kept(slide, crowding):
    Path("slide.subtype.preview.png").write_text("marked")
    (report,) = pathcli.subtype_to_files(slide, model=crowding.model, preview=True)
    assert "is kept" in report["error"]


def test_a_named_file_is_replaced_but_not_the_users_file_beside_it(slide, model):
    Path("cells.csv").write_text("old")
    Path("cells.run.json").write_text('{"mine": 1}')
    (report,) = pathcli.detect_to_files(slide, "cells.csv", model=model)
    assert len(pd.read_csv("cells.csv")) == report["nuclei"]
    assert Path("cells.run.json").read_text() == '{"mine": 1}'
    assert json.loads(Path(report["record"]).read_text())["output"] == "cells.csv"


@pytest.mark.parametrize("order", [1, -1])
def test_detect_and_classify_keep_each_others_results(cli, slide, order):
    commands = [("detect", slide, "--outlines"), ("classify", slide)][::order]
    reports = [json.loads(cli(*own, "--out", "out", "--json").out) for own in commands * 2]
    assert [report.get("skipped", False) for report in reports] == [False, False, True, True]
    outlined, typed = (Path(report["output"]).read_text() for report in reports[:2][::order])
    assert "Polygon" in outlined and "tumour_probability" in typed
    assert sorted(pd.read_csv("out/summary.csv")["command"]) == ["classify", "detect"]


def test_results_with_one_stem_have_a_record_each(cli, slide, crowding):
    other = tiff("other.tif", draw_tissue(64, 64)[0])
    commands = [
        ("detect", slide, "--out", "cells.csv"),
        ("detect", other, "--out", "cells.geojson"),
        ("subtype", slide, "--model", crowding.model, "--out", "cells.parquet"),
    ]
    reports = [json.loads(cli(*own, "--json").out) for own in commands * 2]
    assert [report.get("skipped", False) for report in reports] == [False] * 3 + [True] * 3
    stored = {path.name: records.Record.read(path).fields for path in Path().glob("*.run.json")}
    assert {name: (own["input"], own["output"]) for name, own in stored.items()} == {
        "cells.run.json": ("slide.tiff", "cells.csv"),
        "cells.geojson.run.json": ("other.tif", "cells.geojson"),
        "cells.parquet.run.json": ("slide.tiff", "cells.parquet"),
    }


@pytest.mark.parametrize("moves", [0, 1, 2])
def test_a_kill_between_a_result_and_its_record_blocks_nothing(slide, model, monkeypatch, moves):
    pathcli.detect_to_files(slide, model=model, threshold=0.99)
    left, put_in_place = [None] * moves, records.put_in_place

    def dying(draft, path):
        if not left:
            raise KeyboardInterrupt
        put_in_place(draft, path)
        left.pop()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(records, "put_in_place", dying)
        patch.setattr("pathcli.plots.nuclei_preview.draw_preview", lambda path, *_: path.touch())
        pathcli.detect_to_files(slide, model=model, preview=True)
    (report,) = pathcli.detect_to_files(slide, model=model, force=True)
    assert report["nuclei"] == len(json.loads(Path("slide.geojson").read_text())["features"]) > 10
    assert not list(Path().glob(".*")) and not Path("slide.preview.png").exists()


def test_eval_replaces_only_its_own_unchanged_files():
    data = write_set(Path("data"), {"": 1})
    options = {"predictions": data / "labels", "mpp": 0.5, "out": "scores"}
    for _ in range(2):
        pathcli.evaluate(data, **options)
    Path("scores/per-image.csv").write_text("mine")
    with pytest.raises(pathcli.UsageError, match=r"per-image\.csv"):
        pathcli.evaluate(data, **options)
    assert Path("scores/per-image.csv").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.safetensors", "history.csv", "learning-curve.png"])
def test_train_refuses_a_folder_with_the_users_own_file(cli, name):
    Path("m").mkdir()
    Path("m", name).write_text("mine")
    options = "--mpp", 0.5, "--init", "pgt-compact", "--steps", 1, "--out", "m"
    run = cli("train", "pgt", write_set(Path("data"), {"": 2}), *options)
    assert run.status == 2 and name in run.err and Path("m", name).read_text() == "mine"


def test_train_keeps_what_appears_during_the_run_and_then_finishes():
    def write(*_):
        Path("m").mkdir(exist_ok=True)
        for name in ("README.md", "best.checkpoint.pt"):
            Path("m", name).write_text("mine")

    data = write_set(Path("data"), {"": 2})
    options = {"out": "m", "mpp": 0.5, "init": "pgt-compact", "steps": 1}
    with pytest.raises(pathcli.UsageError, match="README"):
        pathcli.train("pgt", data, progress=write, **options)
    assert Path("m/README.md").rename("notes.md").read_text() == "mine"
    pathcli.train("pgt", data, **options)
    assert pathcli.load_model("m") and Path("m/best.checkpoint.pt").exists()


@pytest.mark.parametrize("out", ["results_v0.3/", "results_v0.3", "results.new/", "a.csv/"])
def test_a_folders_name_may_hold_a_dot(cli, slide, out):
    assert cli("detect", slide, "--out", out).status == 0 and Path(out, "slide.geojson").exists()


@pytest.mark.parametrize(
    "arguments", [[""], ["slide.tiff", "--out", ""], ["slide.tiff", "--roi", ""]]
)
def test_an_empty_argument_is_a_wrong_call(cli, slide, arguments):
    assert cli("detect", *arguments).status == 2 and list(Path().iterdir()) == [slide]
    with pytest.raises(pathcli.UsageError, match="empty"):
        pathcli.detect_to_files([slide, ""])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize(
    "arguments",
    [
        "detect pipe.svs",
        "detect pipe.dcm",
        "subtype pipe.png",
        "detect pipe.txt",
        "detect slide.tiff --roi pipe.geojson",
        "classify slide.tiff --cells pipe.csv",
    ],
)
def test_a_pipe_is_refused(cli, slide, arguments):
    os.mkfifo(arguments.split()[-1])
    run = cli(*arguments.split())
    assert run.status and "a pipe" in run.err


def test_a_reader_that_stops_listening_fails_no_slide(slide):
    shutil.copy(slide, "other.tiff")
    listening, talking = os.pipe()
    os.close(listening)
    command = [sys.executable, "-m", "pathcli", "detect", slide, "other.tiff", "--json"]
    assert subprocess.run(command, stdout=talking, stderr=talking).returncode == 0
    os.close(talking)
    assert pd.read_csv("summary.csv")["status"].tolist() == ["ok", "ok"]


def test_a_callers_faulty_progress_is_no_slides_failure(slide, model):
    with pytest.raises(ZeroDivisionError):
        pathcli.detect_to_files(slide, model=model, progress=lambda *_: 1 / 0)
    assert not Path("summary.csv").exists()
