import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from drawing import collection, draw_tissue, save_region
from PIL import Image

import pathcli
from pathcli.analyses import subtype as subtyping
from pathcli.slides.pixel_size import PixelSize
from pathcli.slides.sample import write_pyramid
from pathcli.survey import survey

TUMOUR = {"objectType": "annotation", "classification": {"name": "Tumor"}}


@pytest.fixture
def subtype(cli, crowding):
    return lambda *arguments: cli("subtype", *arguments, "--model", crowding.model, "--quiet")


@pytest.fixture
def halves():
    """Crowded on the left, sparse on the right."""
    pixels = np.hstack([draw_tissue(300, 200, spacing=spacing)[0] for spacing in (20, 34)])
    write_pyramid(Path("halves.tiff"), pixels, 0.5)
    return Path("halves.tiff")


def test_many_regions_give_one_table(subtype):
    regions = [
        save_region(Path(f"in/={kind}.png"), kind, 99, 260) for kind in ("crowded", "sparse")
    ]
    run = subtype("in", "lost.png", "--mpp", 0.5, "--out", "calls.csv", "--preview")
    table = pd.read_csv("calls.csv")
    assert run.status == 1 and table["status"].tolist() == ["ok", "ok", "failed"]
    assert table["label"][:2].tolist() == ["crowded", "sparse"] and table["p_crowded"][0] > 0.6
    assert run.out.startswith(f"{regions[0]}: crowded (probability")
    assert run.out.count("trained on 6 regions of 6 patients") == 2
    assert Image.open("=sparse.subtype.preview.png").width > 1000


def test_nothing_is_written_unless_asked(subtype, crowding, slide):
    report = json.loads(subtype(slide, "--json").out)
    assert list(Path().iterdir()) == [slide]
    assert pathcli.subtype(slide, model=crowding.model).items() <= report.items()
    assert sum(report["probabilities"].values()) == pytest.approx(1, abs=1e-3)


def test_each_annotation_is_called_and_the_tumour_makes_the_slides_call(subtype, halves):
    holed = shapely.box(0, 0, 300, 200).difference(shapely.box(100, 0.1, 300, 199.9))
    Path("roi.geojson").write_text(
        collection(
            (holed, {"name": "$left$", "classification": {"name": "Stroma"}}),
            (shapely.box(300, -50, 900, 200), TUMOUR),
            (shapely.box(0, 0, 30, 30), TUMOUR),
            (shapely.box(5, 5, 9, 9), {"objectType": "detection"}),
            (shapely.Point(5, 5), TUMOUR),
        )
    )
    run = subtype(halves, "--roi", "roi.geojson", "--json", "--out", "calls.geojson", "--preview")
    report = json.loads(run.out)
    left, right, tiny = report["regions"]
    assert [own["label"] for own in report["regions"]] == ["crowded", "sparse", "indeterminate"]
    assert (left["region"], left["in_slide_call"]) == ("$left$", False) and 45 <= left[
        "nuclei"
    ] <= 55
    assert report["label"] == "sparse" and report["nuclei"] == right["nuclei"] + tiny["nuclei"]
    features = json.loads(Path("calls.geojson").read_text())["features"]
    assert [f["properties"]["classification"]["name"] for f in features][:2] == [
        "crowded",
        "sparse",
    ]
    assert shapely.geometry.shape(features[1]["geometry"]).bounds == (300, 0, 600, 200)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (collection((shapely.box(700, 0, 900, 90), {})), "outside"),
        (collection((shapely.Point(1, 1), {})), "no annotation"),
        ("{", "roi.geojson"),
        ("3", "roi.geojson"),
    ],
)
def test_a_wrong_roi_names_the_cause(subtype, halves, text, cause):
    Path("roi.geojson").write_text(text)
    run = subtype(halves, "--roi", "roi.geojson")
    assert run.status == 1 and cause in run.err


def test_inputs_and_other_results_are_not_replaced(cli, subtype, halves, slide):
    text = collection((shapely.box(0, 0, 100, 100), {}))
    Path("rois").mkdir()
    for name in ("halves.geojson", "slide.tiff.geojson"):
        Path("rois", name).write_text(text)
    assert subtype(halves, "--roi", "rois", "--out", "rois/halves.geojson").status == 2
    assert subtype(halves, slide, "--roi", "rois/halves.geojson").status == 2
    assert subtype(halves, "--roi", "rois", "--out", "rois").status == 1
    assert Path("rois/halves.geojson").read_text() == text
    assert [subtype(halves, slide, "--roi", "rois", "--out", "out").status for _ in "ab"] == [0, 0]
    assert len(pd.read_csv("out/summary.csv")) == 2
    assert cli("detect", slide, "--out", "out").status == 2


def test_a_call_that_hangs_on_an_estimated_pixel_size_is_not_made(crowding, monkeypatch):
    save_region(Path("roi.png"), "crowded")
    reasons = []

    def weigh(model, view, chosen):
        """Crowded until the nuclei lie 12 µm apart."""
        assert np.ptp(chosen["x"]) / view.pixel_size.x == pytest.approx(165, abs=12)
        return np.array([12 - np.exp(chosen["spacing_3"].median()), 0]), np.ones(len(chosen))

    monkeypatch.setattr(subtyping, "weigh", weigh)
    for doubt in ((0.98, 1.02), (0.98, 1.8)):
        estimate = PixelSize(0.5, 0.5, "estimate", doubt)
        monkeypatch.setattr(survey, "estimate_pixel_size", lambda _, size=estimate: size)
        reasons.append(pathcli.subtype("roi.png", model=crowding.model)["reason"])
    assert reasons[0] is None and "--mpp" in reasons[1]


def test_the_shipped_model_states_its_limits_and_does_not_call_glass(cli):
    Image.new("RGB", (600, 400), (242, 242, 242)).save("glass.png")
    run = cli("subtype", "glass.png", "--mpp", 0.25, "--preview", "--out", "calls.parquet")
    assert run.status == 0 and "indeterminate (too few tumour nuclei" in run.out
    assert "19 patients" in run.out and "papillary RCC" in run.out
    assert pd.read_parquet("calls.parquet")["label"].tolist() == ["indeterminate"]


def test_a_model_of_the_wrong_kind_is_a_wrong_call(cli, slide):
    assert cli("subtype", slide, "--model", "micronet-narrow").status == 2
    assert cli("detect", slide, "--model", "ivit-prcc").status == 2
    assert cli("detect", slide, "--outliner", "pgt-compact").status == 2


def test_tissue_without_tumour_is_not_called(real_data):
    model = pathcli.load_model("ivit-prcc")
    labels = sorted((real_data / "ocelot" / "val" / "labels").glob("kidney*"))
    free = [path for path in labels if not pd.read_csv(path)["tumour"].any()]
    images = [path.parents[1] / "images" / f"{path.stem}.jpg" for path in free]
    reports = [pathcli.subtype(image, model=model, mpp=0.5) for image in images]
    reports.append(pathcli.subtype(real_data / "slides" / "cmu-1-small-region.svs", model=model))
    assert len(reports) > 1 and all("too few" in report["reason"] for report in reports)


def test_overlapping_annotations_count_once_and_ignored_ones_not_at_all(crowding, halves):
    left, ignored = shapely.box(0, 0, 300, 200), {"classification": {"name": "Ignore*"}}
    Path("roi.json").write_text(
        collection((left, {}), (left, {}), (shapely.box(300, 0, 600, 200), ignored))
    )
    report = pathcli.subtype(halves, roi="roi.json", model=crowding.model)
    assert report["nuclei"] == report["regions"][0]["nuclei"] > 100


def test_a_run_that_calls_nothing_keeps_the_earlier_table(subtype, slide):
    subtype(slide, "--out", "calls.csv")
    assert subtype("mistyped.tiff", "--out", "calls.csv").status == 1
    assert pd.read_csv("calls.csv")["status"].tolist() == ["ok"]
