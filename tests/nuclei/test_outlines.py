import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from drawing import LOOKS, collection, draw_masks, draw_tissue, write_set
from PIL import Image
from scipy import ndimage
from scipy.io import savemat
from scipy.spatial import KDTree

import pathcli
from pathcli.evaluation import metrics
from pathcli.nets.micronet import MicroNet, MicroNetConfig
from pathcli.nuclei import outlines
from pathcli.slides import tiles


def polygons(rays, centres):
    return shapely.polygons(centres[:, None] + rays[..., None] * outlines.DIRECTIONS)


def test_the_published_width_has_193_million_parameters():
    with torch.device("meta"):
        net = MicroNet(MicroNetConfig(width=64, head_width=512), classes=4)
        outputs = net(torch.zeros(1, 252, 252, 3))
    assert round(sum(p.numel() for p in net.parameters()) / 1e6) == 193
    assert [output.shape for output in outputs] == [(1, 5, 252, 252)] * 4


@pytest.mark.parametrize("angle", [0, 0.5, 2])
def test_an_ellipse_is_measured(angle):
    y, x = np.mgrid[:100, :100] + 0.5 - 50
    along, across = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    inside = outlines.erode((np.hypot(along / 24, across / 14) < 1).astype(int)).astype(float)
    rays = outlines.trace(inside, np.array([[52.0, 49.0]]), 0.25)
    sizes = outlines.measure(0.25 * rays[..., None] * outlines.DIRECTIONS)
    assert sizes["area_um2"] == pytest.approx(np.pi * 6 * 3.5, rel=0.04)
    assert (sizes["major_axis_um"], sizes["minor_axis_um"]) == pytest.approx((12, 7), rel=0.04)


def test_seeds_split_touching_nuclei():
    y, x = np.mgrid[:60, :60] + 0.5
    centres = np.array([[22.0, 30.0], [38.0, 30.0]])
    inside = np.any([np.hypot(x - cx, y - cy) < 10 for cx, cy in centres], axis=0).astype(float)
    left, right = polygons(outlines.trace(inside, centres, 0.5), centres)
    assert left.intersection(right).area < 0.05 * left.area
    assert left.area == pytest.approx(right.area, rel=0.02) and 280 < left.area < 350


@pytest.mark.parametrize("seed", range(20))
def test_any_map_and_any_seeds_give_valid_polygons(seed):
    rng = np.random.default_rng(seed)
    inside = ndimage.gaussian_filter(rng.random((80, 60)), rng.uniform(0, 3)) ** rng.uniform(0, 9)
    centres = rng.uniform(-3, (63, 83), (rng.integers(1, 60), 2)).clip(0.5, (59.5, 79.5))
    centres = np.vstack([centres, centres[:1]])
    rays = outlines.trace(inside * (seed > 0), centres, 0.5)
    shapes = polygons(outlines.cut_to(rays, centres, np.array([[0, 0], [60, 80]])), centres)
    shapes = shapely.transform(shapes, lambda corners: corners.round(2))
    assert shapely.is_valid(shapes).all() and shapely.box(0, 0, 60, 80).covers(shapes).all()


def test_stains_are_separated():
    pixels = np.empty((40, 40, 3), np.uint8)
    pixels[:] = 256 * 10 ** -(0.6 * outlines.STAINS[0] + 0.2 * outlines.STAINS[1]) - 0.5
    found = outlines.stain_densities(pixels, np.array([[20.0, 20.0]]), np.full((1, 32), 6.0))
    assert found[0] == pytest.approx((0.6, 0.2), abs=0.01)


def test_dice_and_panoptic_quality():
    truth, found = np.zeros((2, 10, 30), np.int32)
    truth[:, :10], truth[:, 10:20] = 1, 2
    found[:, :8], found[:, 15:20], found[:, 25:] = 3, 1, 2  # IoU 0.8, just 0.5, and none
    scores = metrics.summarise_outlines(metrics.overlaps(truth, found, 3))
    assert scores == pytest.approx({"dice": 260 / 380, "pq": 0.8 / (1 + 1 + 0.5)}, abs=1e-4)


def test_neighbours_are_parted_and_others_left_alone():
    rng = np.random.default_rng(0)
    crowd = 12 * np.mgrid[:8, :8].reshape(2, -1).T + rng.uniform(-2, 2, (64, 2))
    centres, angles = np.vstack([crowd, (200, 200)]), np.arctan2(*outlines.DIRECTIONS.T)
    rays = 7 + 2 * np.cos(2 * angles + rng.uniform(0, 7, (65, 1)))
    before, after = (polygons(own, centres) for own in (rays, outlines.parted(rays, centres, 2)))
    covered = [shapely.union_all(own).area for own in (before, after)]
    assert shapely.area(before).sum() > 1.1 * covered[0] and shapely.is_valid(after).all()
    assert shapely.area(after).sum() < 1.003 * covered[1] and covered[1] > 0.93 * covered[0]
    assert after[-1].equals_exact(before[-1], 1e-4)
    nested, sizes = (
        np.array([(20.0, 20), (25, 20)]),
        np.repeat([[12.0], [3]], outlines.RAYS, axis=1),
    )
    assert shapely.intersection(*polygons(outlines.parted(sizes, nested, 2), nested)).area < 0.1


@pytest.mark.parametrize(("mpp", "by"), [(0.5, True), (0.25, True), (0.25, "micronet-narrow")])
def test_outlines_fit_their_nuclei_across_seams(model, monkeypatch, mpp, by):
    pixels, drawn = draw_tissue(420, 260)
    Image.fromarray(pixels).resize((round(210 / mpp), round(130 / mpp))).save("image.png")
    monkeypatch.setattr(tiles, "TILE_PX", 192)
    found = pathcli.detect("image.png", model=model, mpp=mpp, outlines=by)
    assert found.attrs.get("outliner", True) == by
    plain = pathcli.detect("image.png", model=model, mpp=mpp)
    ordered = (
        table.sort_values(["x", "y"], ignore_index=True) for table in (found[[*plain]], plain)
    )
    pd.testing.assert_frame_equal(*ordered)
    nearest = KDTree(drawn[["x", "y"]]).query(found[["x", "y"]] * mpp / 0.5)[1]
    radii_um = np.array([LOOKS[name][0] / 2 for name in drawn["class"][nearest]])
    assert np.abs(np.sqrt(found["area_um2"] / np.pi) - radii_um).max() < 0.6
    assert np.allclose(shapely.area(found["outline"]) * mpp**2, found["area_um2"], rtol=0.01)


def test_outlines_reach_every_format(cli, slide):
    for name in ("a.geojson", "b.csv", "c.parquet"):
        assert cli("detect", slide, "--outlines", "--preview", "--out", name).status == 0
    features = json.loads(Path("a.geojson").read_text())["features"]
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    table, parquet = pd.read_csv("b.csv"), pd.read_parquet("c.parquet")
    assert {shape.geom_type for shape in shapes} == {"Polygon"} and shapely.is_valid(shapes).all()
    assert shapely.equals(shapely.from_wkb(parquet["outline"]), shapes).all()
    assert list(features[0]["properties"]["measurements"]) == list(table)[3:]
    assert list(table)[7:9] == ["area_um2", "perimeter_um"] and len(table) == len(shapes)


@pytest.mark.parametrize("name", ["a.geojson", "a.csv", "a.parquet"])
def test_glass_has_no_outlines(cli, name):
    Image.new("RGB", (300, 200), (242, 242, 242)).save("glass.png")
    run = cli("detect", "glass.png", "--mpp", 0.5, "--outlines", "--out", name, "--json")
    assert (run.status, json.loads(run.out)["nuclei"]) == (0, 0)


def test_polygon_labels_score_as_their_masks_do():
    pixels, nuclei = draw_tissue(150, 120)
    discs = shapely.buffer(
        shapely.points(nuclei[["x", "y"]].to_numpy()), [LOOKS[n][0] for n in nuclei["class"]]
    )
    for kind in ("mat", "geojson"):
        Path(kind).mkdir()
        Image.fromarray(pixels).save(f"{kind}/a.png")
    savemat("mat/a.mat", {"inst_map": 3 * draw_masks(nuclei, (150, 120))[0]})
    Path("geojson/a.geojson").write_text(collection(*((disc, {}) for disc in discs)))
    first, second = (
        pathcli.evaluate(kind, mpp=0.5, outlines=True).scores["outlines"]
        for kind in ("mat", "geojson")
    )
    assert first["pq"] > 0.7 and first["pq"] == pytest.approx(second["pq"], abs=0.01)


def test_points_cannot_train_a_micronet():
    with pytest.raises(pathcli.InputError, match="outline of every nucleus"):
        pathcli.train("micronet", write_set(Path("data"), {"": 2}), out="m", mpp=0.5)


def test_the_shipped_outliner_gives_no_grades():
    config = pathcli.load_model("micronet-narrow").config
    assert not config.grades and not config.tells_tumour


def test_monuseg(real_data):
    scores = pathcli.evaluate(real_data / "monuseg", mpp=0.25, outlines=True).scores
    assert scores["outlines"]["pq"] >= 0.58
