import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from drawing import collection, draw_tissue
from slide_files import tiff

import pathcli
from pathcli.survey import survey


@pytest.fixture
def cohort():
    Path("in").mkdir()
    return [tiff(f"in/{name}.tif", draw_tissue(64, 64, seed)[0]) for seed, name in enumerate("abc")]


def skipped(*arguments, run=pathcli.detect_to_files, **options):
    reports = run(*arguments, **options)
    assert all(report["status"] == "ok" for report in reports)
    return [report.get("skipped", False) for report in reports]


def test_the_summary_is_ready_for_statistics(cli, cohort):
    Path("in/0 bad.svs").write_text("not a slide")
    assert cli("detect", "in", "--out", "out").status == 1
    table = pd.read_csv("out/summary.csv")
    assert table["status"].tolist() == ["failed", "ok", "ok", "ok"]
    good, counts = table[1:], table[1:].filter(like="count_").to_numpy()
    assert (counts.sum(axis=1) == good["nuclei"]).all() and good["nuclei"].min() > 0
    for kind, per in (("fraction_", "nuclei"), ("per_mm2_", "tissue_mm2")):
        expected = counts / good[[per]].to_numpy()
        assert good.filter(like=kind).to_numpy() == pytest.approx(expected, rel=1e-3)
    assert not list(Path("out").glob(".*"))


def test_a_list_as_people_save_it(cli, cohort):
    lines = [
        "# batch 1",
        "in/a.tif",
        "",
        ' "b.tif" ',
        str(cohort[2].resolve()),
        "in/a.tif",
        "x.svs",
    ]
    Path("in/list.TXT").write_text("\r\n".join(lines), encoding="utf-8-sig")
    run = cli("detect", "in/list.TXT", "--json")
    assert [json.loads(line)["status"] for line in run.out.splitlines()] == ["ok"] * 3 + ["failed"]
    shutil.copy("in/a.tif", "b.tif")
    assert "full path" in cli("detect", "in/list.TXT").err
    assert cli("detect", "lost.txt").status == 2


def test_what_is_finished_is_skipped_and_the_rest_done_again(cohort, model):
    first = pathcli.detect_to_files("in", "out", model=model)
    Path("out/summary.csv").unlink()
    assert pathcli.detect_to_files("in", "out", model=model) == [
        r | {"skipped": True} for r in first
    ]
    assert len(pd.read_csv("out/summary.csv")) == 3

    Path("out/a.geojson").unlink()
    tiff("in/b.tif", draw_tissue(64, 64, 9)[0])
    assert skipped("in", "out", model=model) == [False, False, True]
    Path("in").rename("moved")
    assert skipped("moved", "out", model=model) == [True] * 3
    assert pd.read_csv("out/summary.csv")["input"].str.startswith("moved").tolist() == [True] * 3


def test_a_change_in_the_middle_of_a_slide_is_noticed(model):
    pixels = draw_tissue(300, 300)[0]
    for _ in range(2):
        assert skipped(tiff("a.tif", pixels), model=model) == [False]
        pixels[140:160] = 240


@pytest.mark.parametrize(
    "change",
    [
        {"threshold": 0.3},
        {"mpp": 0.52},
        {"mask": False},
        {"roi": "roi.json"},
        {"outlines": True},
        {"model": "micronet-narrow"},
        {"format": "csv"},
        {"preview": True},
    ],
)
def test_other_settings_are_not_skipped(cohort, model, change):
    Path("roi.json").write_text(collection((shapely.box(0, 0, 40, 40), {})))
    runs = {}, change, change, change | {"force": True}
    assert [skipped(cohort[0], **{"model": model} | own)[0] for own in runs] == [0, 0, 1, 0]


@pytest.mark.parametrize("out", ["out", "calls.csv", "calls.geojson"])
def test_subtype_skips_too(cohort, crowding, out):
    options = {"run": pathcli.subtype_to_files, "model": crowding.model}
    assert skipped(cohort[:2], out, **options) == [False, False]
    assert skipped(cohort, out, **options) == [True, True, False]
    if out == "calls.geojson":
        assert len(json.loads(Path(out).read_text())["features"]) == 3
    else:
        assert len(pd.read_csv("out/summary.csv" if out == "out" else out)) == 3
    assert not list(Path().rglob(".*"))


def test_a_fault_of_any_kind_fails_only_its_slide(cohort, model, monkeypatch):
    read_overview = survey.read_overview

    def failing(view):
        if view.slide.path.name == "a.tif":
            raise MemoryError
        return read_overview(view)

    monkeypatch.setattr(survey, "read_overview", failing)
    reports = pathcli.detect_to_files("in", model=model)
    assert [r["status"] for r in reports] == ["failed", "ok", "ok"] and "Memory" in reports[0][
        "error"
    ]


def test_two_slides_of_one_name_in_different_jobs(cohort, model):
    other = tiff("a.tif", draw_tissue(99, 99)[0])
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(
            lambda s: pathcli.detect_to_files(s, "out", model=model), [cohort[0], other]
        )
        good, bad = sorted((own[0] for own in runs), key=lambda report: "error" in report)
    assert "same name" in bad["error"]
    assert len(json.loads(Path("out/a.geojson").read_text())["features"]) == good["nuclei"]
    assert sorted(pd.read_csv("out/summary.csv")["status"]) == ["failed", "ok"]


def test_jobs_that_share_a_summary_lose_no_row(model):
    def job(number):
        for slide in range(4):
            pathcli.detect_to_files(f"{number}-{slide}.svs", model=model)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(job, range(6)))
    assert len(pd.read_csv("summary.csv")) == 24 and not list(Path().glob(".*"))


def test_a_summary_from_an_earlier_release_keeps_its_rows(cohort, model):
    Path("summary.csv").write_text(
        "input,status,error,output,nuclei,tissue_mm2,mpp,count_stromal\n"
        "in/a.tif,ok,,a.geojson,1000,1,0.5,7\n"
        "in/a.tif,ok,,a.classified.geojson,2000,1,0.5,7\n"
        "in/b.tif,failed,lost,,,,,\n"
        "in/z.tif,ok,,z.geojson,3000,1,0.5,7\n"
    )
    pathcli.detect_to_files(cohort[:2], model=model)
    assert pd.read_csv("summary.csv")["nuclei"].tolist() == [4, 2000, 4, 3000]


def test_a_failed_classify_leaves_the_row_of_the_detection(cli, cohort):
    cli("detect", cohort[0])
    cli("classify", cohort[0], "--cells", "lost.csv")
    assert pd.read_csv("summary.csv")["status"].tolist() == ["ok", "failed"]


def test_a_users_columns_stay_and_a_stale_preview_goes(cohort, model):
    pathcli.detect_to_files(cohort[:2], model=model, preview=True)
    pd.read_csv("summary.csv").assign(grade=[3, 1]).to_csv("summary.csv", index=False)
    pathcli.detect_to_files(cohort[1:], model=model, threshold=0.99)
    assert pd.read_csv("summary.csv")["grade"].fillna(0).tolist() == [3, 1, 0]
    assert [path.name for path in Path().glob("*.png")] == ["a.preview.png"]


def test_namesakes_that_differ_only_in_the_middle(model):
    for seed, folder in enumerate("ab"):
        Path(folder).mkdir()
        pixels = np.pad(draw_tissue(64, 64, seed)[0], ((400, 400), (0, 0), (0, 0)))
        (report,) = pathcli.detect_to_files(tiff(f"{folder}/core.tif", pixels), model=model)
    assert "same name" in report["error"]


def test_a_result_among_the_annotations_is_not_taken_for_them(cohort, model):
    Path("in/a.tif.geojson").write_text(collection((shapely.box(0, 0, 40, 40), {})))
    assert [skipped(cohort[0], "in", roi="in", model=model) for _ in "ab"] == [[False], [True]]
