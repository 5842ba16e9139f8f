import copy
import dataclasses
import json
import math
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from drawing import agreement, draw_tissue
from PIL import Image

import pathcli
from pathcli.inference import engine
from pathcli.slides import tiles
from pathcli.slides.sample import write_pyramid

CLASSES = ["inflammatory", "epithelial", "stromal"]


def qupath_features(path):
    """The features of a GeoJSON file, after checking what QuPath 0.4 to 0.6 need of them."""
    document = json.loads(Path(path).read_text())
    assert document["type"] == "FeatureCollection"
    for feature in document["features"]:
        properties = feature["properties"]
        assert feature["type"] == "Feature" and feature["geometry"]["type"] == "Point"
        assert "id" not in feature and "type" not in properties
        assert properties["objectType"] == "detection"
        assert properties["classification"]["name"] in CLASSES
        assert [type(value) for value in properties["classification"]["color"]] == [int] * 3
        assert all(map(math.isfinite, properties["measurements"].values()))
    return document["features"]


@pytest.mark.parametrize("mpp", [0.5, 0.2325, 0.62])
def test_nuclei_are_found_in_full_resolution_pixels(model, mpp):
    pixels, drawn = draw_tissue(400, 300)
    image = Image.fromarray(pixels).resize((round(200 / mpp), round(150 / mpp)))
    write_pyramid(Path("slide.tiff"), np.asarray(image), mpp)
    found = pathcli.detect("slide.tiff", model=model)
    assert list(found) == ["x", "y", "class", "score", *(f"p_{name}" for name in CLASSES)]
    assert found.attrs["mpp"] == pytest.approx(mpp) and found.attrs["nuclei"] == len(found)
    assert np.allclose(found.filter(like="p_").sum(axis=1), 1, atol=1e-3)
    assert agreement(found[["x", "y"]] * mpp / 0.5, drawn, radius=2) > 0.97


@pytest.mark.parametrize("spacing", [12, 26])
def test_each_nucleus_comes_once_across_seams(model, monkeypatch, spacing):
    pixels, drawn = draw_tissue(450, 450, spacing=spacing)
    Image.fromarray(pixels).save("image.png")
    monkeypatch.setattr(tiles, "TILE_PX", 192)
    found = pathcli.detect("image.png", model=model, mpp=0.5)
    assert len(found) == len(drawn) and agreement(found, drawn) == 1


def test_a_crowded_tile_has_no_cap(model):
    pixels, drawn = draw_tissue(540, 540, spacing=12)
    Image.fromarray(pixels).save("image.png")
    assert len(drawn) > 1900
    assert agreement(pathcli.detect("image.png", model=model, mpp=0.5), drawn) > 0.98


def test_batches_shrink_to_fit_and_give_the_same_nuclei(model, monkeypatch):
    Image.fromarray(draw_tissue(400, 200)[0]).save("image.png")
    monkeypatch.setattr(tiles, "TILE_PX", 96)
    single = pathcli.detect("image.png", model=model, mpp=0.5)
    sizes, predict = [], type(model).predict

    def short_of_memory(model, images, *rest):
        sizes.append(len(images))
        if len(images) > 3:
            raise torch.OutOfMemoryError
        return predict(model, images, *rest)

    monkeypatch.setattr(engine, "CPU_BATCH", 6)
    monkeypatch.setattr(type(model), "predict", short_of_memory)
    batched = pathcli.detect("image.png", model=model, mpp=0.5)
    assert agreement(single, batched, radius=0.1) == 1 and sizes[0] == 6 and 3 in sizes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_agrees_with_the_cpu(model):
    sample = pathcli.write_sample()
    assert (
        agreement(pathcli.detect(sample, device="cuda"), pathcli.detect(sample, model=model)) > 0.99
    )


def test_nan_is_an_error_not_zero_nuclei(model, slide):
    broken = dataclasses.replace(model, net=copy.deepcopy(model.net))
    broken.net.prompts.data.fill_(math.nan)
    with pytest.raises(pathcli.ModelError, match="not finite"):
        pathcli.detect(slide, model=broken)


def test_the_command_writes_what_it_reports(cli, slide):
    run = cli("detect", slide, "--out", "out/cells.geojson", "--json", "--preview")
    report = json.loads(run.out)
    assert run.status == 0
    assert (
        report["nuclei"]
        == len(qupath_features("out/cells.geojson"))
        == sum(report["counts"].values())
        > 15
    )
    assert report["tissue_mm2"] == pytest.approx(0.075 * 0.06)
    assert (report["mpp"], report["mpp_source"], report["bounds_offset"]) == (0.5, "file", [0, 0])
    assert (
        json.loads(Path("out/cells.run.json").read_text())["model_sha256"] == report["model_sha256"]
    )
    assert sorted(p.name for p in Path("out").iterdir()) == [
        "areas",
        "cells.geojson",
        "cells.preview.png",
        "cells.run.json",
    ]
    assert Image.open("out/cells.preview.png").width > 1000


def test_glass_is_an_empty_success(cli):
    Image.new("RGB", (300, 200), (242, 242, 242)).save("glass.png")
    run = cli("detect", "glass.png", "--mpp", 0.5, "--format", "csv", "--preview", "--quiet")
    assert (run.status, run.err) == (0, "")
    assert (
        Path("glass.csv").read_text() == "x,y,class,score,p_inflammatory,p_epithelial,p_stromal\n"
    )


def test_a_batch_goes_on_past_bad_inputs(cli, slide):
    Path("in").mkdir()
    odd = "=[red] $x$ 病理.v2"
    for name in ("slide.TIFF", f"{odd}.tiff"):
        shutil.copy(slide, f"in/{name}")
    Path("in/empty.svs").touch()
    Path("in/cut.tiff").write_bytes(slide.read_bytes()[:200])
    Image.fromarray(draw_tissue(50, 50)[0]).save("in/unscaled.png")
    run = cli("detect", "in", slide, "missing.svs", "--out", "out", "--preview")
    summary = pd.read_csv("out/summary.csv").set_index("input")
    assert run.status == 1 and odd in run.out and run.err.count("error: ") == 5
    assert summary.index[summary["status"] == "ok"].tolist() == [f"in/{odd}.tiff", "in/slide.TIFF"]
    assert "same name" in summary["error"]["slide.tiff"]
    assert "--mpp" in summary["error"]["in/unscaled.png"]


def test_a_corrupt_tile_fails_the_slide(cli):
    write_pyramid(Path("slide.tiff"), draw_tissue(1100, 1100, spacing=60)[0], 0.5)
    with tifffile.TiffFile("slide.tiff") as tiff, Path("slide.tiff").open("r+b") as file:
        file.seek(tiff.pages[0].dataoffsets[0])
        file.write(bytes(400))
    run = cli("detect", "slide.tiff", "--out", "cells.csv")
    assert run.status == 1 and "damaged near x=0, y=0" in run.err
    assert [path.name for path in Path().iterdir()] == ["slide.tiff"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--out", "cells.xlsx"],
        ["--out", "slide.tiff"],
        ["--out", "slide.tiff/cells.csv"],
        ["--out", "cells.csv", "--format", "parquet"],
        ["other.svs", "--out", "cells.csv"],
        ["--format", "xml"],
        ["--mpp", "40"],
        ["--threshold", "2"],
        ["--device", "abacus"],
    ],
)
def test_a_wrong_call_does_nothing(cli, slide, arguments):
    run = cli("detect", slide, *arguments)
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert list(Path().iterdir()) == [slide]


@pytest.mark.parametrize("name", ["slide.geojson", "summary.csv"])
def test_a_users_own_file_is_not_replaced(cli, slide, name):
    Path(name).write_text("a week of annotation")
    run = cli("detect", slide)
    assert run.status != 0 and name in run.err
    assert Path(name).read_text() == "a week of annotation"


def test_runs_into_one_folder_add_up(cli, slide):
    shutil.copy(slide, "other.tiff")
    assert [cli("detect", name).status for name in (slide, "other.tiff", slide.resolve())] == [
        0
    ] * 3
    assert pd.read_csv("summary.csv")["status"].tolist() == ["ok", "ok"]


def test_a_result_is_replaced_only_by_its_own_slides(cli, slide):
    cli("detect", slide)
    for folder in ("archive", "new"):
        Path(folder).mkdir()
    slide.rename("archive/slide.tiff")
    write_pyramid(Path("new/slide.tiff"), draw_tissue(90, 90)[0], 0.5)
    assert [cli("detect", folder).status for folder in ("new", "archive")] == [1, 0]


def test_a_thumbnail_does_not_block_its_slide(slide):
    Image.new("RGB", (20, 20), "pink").save("slide.jpg")
    assert [report["status"] for report in pathcli.detect_to_files(".")] == ["failed", "ok"]


def test_a_dicom_series_is_one_slide(real_data):
    for name in ("a.dcm", "b.dcm"):
        shutil.copy(real_data / "slides" / "dicom" / "sm_image.dcm", name)
    assert len(pathcli.detect_to_files(".")) == 1


def test_help_imports_nothing_heavy():
    code = "import sys, pathcli.cli.main; print({'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_sample_and_the_example(cli, monkeypatch, capsys):
    assert [cli("sample").status for _ in range(2)] == [0, 2]
    monkeypatch.setattr(sys, "argv", ["", "sample.tiff"])
    example = Path(__file__).parents[2] / "examples" / "inflammation_near_epithelium.py"
    assert len(runpy.run_path(example)["nuclei"]) > 500
    assert "near epithelium" in capsys.readouterr().out


def test_a_real_slide(cli, real_data):
    assert (
        cli(
            "detect", real_data / "slides" / "cmu-1-small-region.svs", "--out", "cells.geojson"
        ).status
        == 0
    )
    assert 1200 < len(qupath_features("cells.geojson")) < 3000
