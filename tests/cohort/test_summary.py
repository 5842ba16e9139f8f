"""The cohort's tables are rewritten, and the user's columns come back cell for cell."""

import csv
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from drawing import collection, draw_tissue
from slide_files import tiff

import pathcli

STORED = Path(__file__).parents[1] / "stored"
NAMES = [
    "count_x",
    "per_mm2_x",
    "fraction_x",
    "p_value",
    "IHC",
    "",
    "",
    "é; a,b",
    "pathcli_nuclei",
    "=A1",
    "IHC",
]
CELLS = ["+", "-", "007", "1,50", " x ", "=A1", "'+", "NA", "", 'a"b', "a\nb", "a\rb", "é", "1e5"]


@pytest.fixture(scope="module")
def tiny():
    return pathcli.load_model(STORED / "model-format-1", "cpu")


@pytest.fixture
def cohort():
    Path("in").mkdir()
    return [tiff(f"in/{name}.tif", draw_tissue(96, 72, seed)[0]) for seed, name in enumerate("abc")]


def read(path="out/summary.csv"):
    with Path(path).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return list(csv.reader(file))


def save(rows, path="out/summary.csv", encoding="utf-8", **dialect):
    with Path(path).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def add_columns(path, names):
    """Each cell holds its column's name and its row's number."""
    header, *rows = read(path)
    save([header + names, *(r + [f"{k} {n}" for k in names] for n, r in enumerate(rows))], path)


@pytest.mark.parametrize("seed", range(12))
def test_any_columns_in_any_place_and_dialect_come_back(cohort, tiny, seed):
    rng = np.random.default_rng(seed)
    pathcli.detect_to_files([*cohort[:2], "lost.svs"], "out", model=tiny)
    rows = read()
    for name in rng.choice(NAMES, 6).tolist():
        place = int(rng.choice([0, len(rows[0]), rng.integers(len(rows[0]))]))
        for row, cell in zip(rows, [name, *rng.choice(CELLS, 3).tolist()], strict=True):
            row.insert(place, cell)
    encoding = rng.choice(["utf-8", "utf-8-sig"])
    dialect = {"delimiter": ",;\t"[seed % 3], "quoting": int(rng.integers(2))}
    save([rows[0], *rows[:0:-1], [""] * len(rows[0])], encoding=encoding, **dialect)
    for force in (False, True):
        pathcli.detect_to_files(cohort[1:], "out", model=tiny, force=force)
        after = read()
        assert after.pop(3)[rows[0].index("input")] == "in/c.tif" and after == rows
    assert Path("out/summary.csv").read_bytes().startswith(b"\xef\xbb\xbf") == ("sig" in encoding)


def test_excels_own_encoding_comes_back_byte_for_byte(cohort, tiny):
    pathcli.detect_to_files(cohort[0], "out", model=tiny)
    header, row = read()
    save([[*header, "Größe"], [*row, "µ"]], encoding="cp1252", delimiter=";")
    pathcli.detect_to_files(cohort[0], "out", model=tiny)
    table = pd.read_csv("out/summary.csv", encoding="cp1252")
    assert table["Größe"].tolist() == ["µ"]


def test_a_users_column_may_have_the_name_of_one_of_ours(cohort, tiny):
    pathcli.detect_to_files([cohort[0], "lost.svs"], "out", model=tiny)
    add_columns("out/summary.csv", ["status", "count_plasma"])
    classes = {"classes": ["plasma", "b", "c"]}
    renamed = replace(tiny, config=tiny.config.model_copy(update=classes), sha256="other")
    for _ in range(2):
        (report,) = pathcli.detect_to_files(cohort[0], "out", model=renamed)
        pathcli.detect_to_files("lost.svs", "out", model=renamed)
        row = pd.read_csv("out/summary.csv").iloc[0]
        assert row[["status", "status.1", "count_plasma"]].tolist() == [
            "ok",
            "status 0",
            "count_plasma 0",
        ]
        assert row["pathcli_count_plasma"] == report["counts"]["plasma"]
        assert "count_stromal" not in row


def test_rows_that_a_user_typed_stay_and_a_waiting_one_is_filled(cohort, tiny):
    pathcli.detect_to_files(cohort[0], "out", model=tiny)
    table = pd.read_csv("out/summary.csv")
    typed = pd.DataFrame({"input": ["in/b.tif", None], "grade": [2, 9]})
    pd.concat([table, typed]).to_csv("out/summary.csv", index=False)
    pathcli.detect_to_files(cohort[1], "out", model=tiny)
    table = pd.read_csv("out/summary.csv", dtype=str).fillna("")
    assert table["status"].tolist() == ["ok", "ok", ""]
    assert table["grade"].tolist() == ["", "2.0", "9.0"]


@pytest.mark.parametrize("names", [["core"] * 3, [None] * 3, ["01", "02", "03"]])
def test_cells_stay_with_their_annotations(cohort, tiny, names):
    boxes = [(shapely.box(32 * n, 0, 32 * n + 32, 72), {"name": k}) for n, k in enumerate(names)]
    Path("roi.json").write_text(collection(*boxes))
    pathcli.detect_to_files(cohort[0], "out", model=tiny, roi="roi.json")
    add_columns("out/regions.csv", ["note"])
    pd.read_csv("out/regions.csv")[::-1].to_csv("out/regions.csv", index=False)
    Path("roi.json").write_text(collection(*boxes[1:]))
    pathcli.detect_to_files(cohort[0], "out", model=tiny, roi="roi.json", threshold=0.1)
    after = pd.read_csv("out/regions.csv")
    assert after["note"].tolist() == ["note 1", "note 2", "note 0"]
    assert after["nuclei"].isna().tolist() == [False, False, True]


@pytest.mark.parametrize("command", ["detect", "subtype"])
def test_a_table_that_r_has_saved(cohort, tiny, crowding, command):
    run = getattr(pathcli, f"{command}_to_files")
    model = tiny if command == "detect" else crowding.model
    run([cohort[0], "late.tif"], "out", model=model)
    add_columns("out/summary.csv", ["grade"])
    pd.read_csv("out/summary.csv").to_csv("out/summary.csv", na_rep="NA", index_label="")
    run(shutil.copy(cohort[1], "late.tif"), "out", model=model)
    table = pd.read_csv("out/summary.csv")
    assert table[["status", "grade"]].to_numpy().tolist() == [["ok", "grade 0"], ["ok", "grade 1"]]


def test_cells_follow_a_slide_that_failed_and_moved_or_whose_name_is_garbled(cohort, tiny):
    slides = [cohort[0].rename("in/Müller.tif"), cohort[1]]
    pathcli.detect_to_files(slides[0], "out", model=tiny)
    pathcli.detect_to_files(slides[1], "out", model=tiny, mpp=0.5, roi="lost.json")
    add_columns("out/summary.csv", ["grade"])
    save(read(), encoding="cp1252")
    pathcli.detect_to_files(slides[1].rename("b.tif"), "out", model=tiny)
    table = pd.read_csv("out/summary.csv")
    assert table[["status", "grade"]].to_numpy().tolist() == [["ok", "grade 1"], ["ok", "grade 0"]]


def test_rows_follow_their_own_files_and_no_others(cohort, tiny):
    (first,) = pathcli.detect_to_files(cohort[0], "old", model=tiny, format="csv")
    pathcli.detect_to_files(cohort[:2], "old", model=tiny, threshold=1)
    pathcli.detect_to_files(cohort[0], "old", model=tiny, format="csv")
    out = Path("old").rename("out")
    shutil.copy(out / "a.geojson.run.json", out / "backup.run.json")
    (out / "b.geojson").unlink()
    save(read()[:2])
    pathcli.detect_to_files(cohort[2], "out", model=tiny)
    table = pd.read_csv("out/summary.csv")
    assert table["output"].tolist() == ["out/a.csv", "out/c.geojson"]
    assert table["nuclei"][0] == first["nuclei"] > 0


def test_a_copied_study_keeps_its_names(cohort, tiny, monkeypatch):
    Path("in/cells.csv").write_text("x,y\n13,13\n")
    monkeypatch.chdir("in")
    pathcli.classify_to_files("a.tif", "cells.csv", "out", model=tiny)
    monkeypatch.chdir(shutil.copytree(".", "../copy", copy_function=shutil.copy))
    pathcli.classify_to_files("a.tif", "cells.csv", "out", model=tiny)
    assert pd.read_csv("out/summary.csv")["output"].tolist() == ["out/a.geojson"]


def test_cells_follow_a_copied_slide_but_not_a_namesake(cohort, tiny):
    pathcli.detect_to_files(cohort[:2], "out", model=tiny)
    add_columns("out/summary.csv", ["grade"])
    for path in Path("out").glob("b.*"):
        path.unlink()
    slides = [shutil.copy(cohort[0], "a.tif"), shutil.copy(cohort[2], "b.tif")]
    pathcli.detect_to_files(slides, "out", model=tiny, threshold=0.9)
    table = pd.read_csv("out/summary.csv", dtype=str).fillna("")
    assert table[["input", "status", "grade"]].to_numpy().tolist() == [
        ["a.tif", "ok", "grade 0"],
        ["b.tif", "ok", ""],
        ["in/b.tif", "", "grade 1"],
    ]


def test_a_result_done_again_by_its_name_changes_its_row(cohort, tiny):
    pathcli.detect_to_files(cohort[0], "out", model=tiny)
    pathcli.detect_to_files(cohort[0], "out/a.geojson", model=tiny, threshold=1)
    assert pd.read_csv("out/summary.csv")["nuclei"].tolist() == [0]


def test_a_deleted_table_is_built_again_from_the_records(cohort, tiny):
    pathcli.detect_to_files(cohort, "out", model=tiny)
    pathcli.detect_to_files(cohort[0], "out/a.apart.csv", model=tiny)
    before = read()
    Path("out/summary.csv").unlink()
    pathcli.detect_to_files(cohort[0], "out", model=tiny)
    assert read() == before


def test_a_failed_rerun_leaves_the_figures_beside_the_error(cohort, tiny):
    pathcli.detect_to_files(cohort, "out", model=tiny)
    before = pd.read_csv("out/summary.csv")
    cohort[0].write_text("cut")
    for slide in cohort:
        pathcli.detect_to_files(slide, "out", model=tiny)
    after = pd.read_csv("out/summary.csv")
    assert after["status"].tolist() == ["failed", "ok", "ok"] and "a.tif" in after["error"][0]
    assert after.iloc[:, 3:].equals(before.iloc[:, 3:])


def test_a_failed_call_keeps_the_earlier_one_in_a_shared_file(cohort, crowding):
    first = pathcli.subtype_to_files(cohort[:2], "calls.csv", model=crowding.model)
    cohort[0].write_text("cut")
    pathcli.subtype_to_files(cohort[:2], "calls.csv", model=crowding.model)
    row = pd.read_csv("calls.csv").iloc[0]
    assert (row["status"], row["nuclei_found"]) == ("failed", first[0]["nuclei_found"])


@pytest.mark.parametrize(
    ("change", "column"),
    [(["--threshold", 0.9], "threshold"), (["--model", STORED / "model-format-1"], "model_sha256")],
)
def test_mixed_settings_show_in_the_table_and_are_said(cli, cohort, change, column):
    assert "mixes" not in cli("detect", "in", "--out", "out").err
    assert column in cli("detect", cohort[1], "--out", "out", "--quiet", *change).err
    a, b, c = pd.read_csv("out/summary.csv")[column]
    assert a == c != b


@pytest.fixture
def study():
    """Release 0.3.0 wrote it, in /study. Git keeps no dates, so those are set again."""
    shutil.copytree(STORED / "study-0.3.0", ".", dirs_exist_ok=True)
    for path in Path().rglob("*.*"):
        os.utime(path, (1e9, 1e9))
    return {path: path.read_bytes() for path in Path().glob("*/*.geojson")}


@pytest.mark.parametrize("again", [False, True])
def test_a_folder_of_0_3_0_is_taken_up_whole(study, tiny, again):
    mine = ["count_x", "per_mm2_x", "p_value", "threshold", "command"]
    tables = [Path("results", name) for name in ("summary.csv", "regions.csv")]
    for path in tables:
        add_columns(path, mine)
    before = [pd.read_csv(path, dtype=str).drop(columns=["input_path", "cells"]) for path in tables]
    model, slide = replace(tiny, name="model"), "slides/b.tif" if again else "lost.svs"
    pathcli.detect_to_files(slide, "results", roi="rois", model=model)
    if again:
        pathcli.classify_to_files("slides/a.tif", "cells.csv", "results", model=model)
    for path, old in zip(tables, before, strict=True):
        new = pd.read_csv(path, dtype=str).dropna(subset=mine[0])
        pd.testing.assert_frame_equal(new.sort_values(mine[0], ignore_index=True)[old.columns], old)
        assert "detect" in new["pathcli_command"].tolist()
    for path, data in study.items():
        found, stored = (
            pd.json_normalize(json.loads(text)["features"]).drop(columns="geometry.coordinates")
            for text in (path.read_bytes(), data)
        )
        pd.testing.assert_frame_equal(found, stored, atol=2e-3)


def test_an_edited_result_of_0_3_0_is_kept(study, tiny):
    edited = Path("results/a.geojson")
    edited.write_text(text := edited.read_text().replace("epithelial", "my own one"))
    reports = pathcli.detect_to_files("slides", "results", model=tiny)
    assert [report["status"] for report in reports] == ["failed", "ok", "failed"]
    assert edited.read_text() == text


def test_the_calls_of_0_3_0_are_taken_up_whole(study, crowding):
    add_columns("calls/summary.csv", ["p_value", "output"])
    pathcli.subtype_to_files("slides/b.tif", "calls", model=crowding.model)
    table = pd.read_csv("calls/summary.csv").fillna({"p_type 1": 0, "p_sparse": 0})
    assert table[["p_value", "output", "p_type 1", "p_sparse"]].to_numpy().tolist() == [
        ["p_value 0", "output 0", 0.5, 0],
        ["p_value 1", "output 1", 0, 0.5],
    ]
