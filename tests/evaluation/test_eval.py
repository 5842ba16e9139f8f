import json
from pathlib import Path

import pandas as pd
import pytest
import shapely
from drawing import write_set
from PIL import Image

import pathcli


def one_image(truths, predictions):
    for folder, rows in (("data", truths), ("found", predictions)):
        Path(folder).mkdir()
        pd.DataFrame(rows, columns=["x", "y", "class"]).to_csv(f"{folder}/a.csv", index=False)
    Image.new("RGB", (200, 50), "pink").save("data/a.png")


def score(**options):
    return pathcli.evaluate("data", predictions="found", **{"mpp": 0.5, **options}).scores


def test_scores_worked_by_hand():
    one_image(
        [
            (10, 10, "a"),
            (40, 10, "a"),
            (70, 10, "b"),
            (100, 10, "b"),
            (130, 10, ""),
            (160, 10, "a|b"),
        ],
        [
            (11, 10, "a"),
            (40, 16, "b"),
            (70, 10, "B"),
            (100, 40, "a"),
            (130, 10, "a"),
            (160, 10, "a"),
        ],
    )
    gated = score()["gated"]
    assert (gated["tp"], gated["fp"], gated["fn"], gated["f_d"]) == (5, 1, 1, round(10 / 12, 4))
    assert gated["f_c"] == {"a": 2 / (2 + 2 + 1), "b": 2 / (2 + 2 + 1)}


def test_the_radius_is_in_micrometres():
    one_image([(10, 10, "a")], [(20, 10, "a")])
    assert [score(mpp=mpp)["gated"]["tp"] for mpp in (0.5, 0.25)] == [0, 1]


def test_no_predictions_score_zero():
    one_image([(10, 10, "a")], [])
    assert (score()["paper"]["f_d"], score()["paper"]["mean_f_c"]) == (0, 0)


def test_class_names_that_do_not_meet_are_named():
    one_image([(10, 10, "epithelial")], [(10, 10, "Tumor")])
    with pytest.raises(pathcli.InputError, match="--rename"):
        score()
    assert score(rename={"tumor": "epithelial"})["paper"]["mean_f_c"] == 1


def test_points_outside_the_image_are_named():
    one_image([(10, 10, "a")], [(10, 190, "a")])
    with pytest.raises(pathcli.InputError, match="outside the 200 × 50"):
        score()


def test_a_missing_prediction_is_not_skipped():
    one_image([(10, 10, "a")], [])
    Path("found/a.csv").unlink()
    with pytest.raises(pathcli.InputError, match="1 of 1 images"):
        score()


def test_a_model_scores_as_its_own_detections_do(cli):
    write_set(Path("data"), {"train": 1, "test": 3})
    common = ["eval", "data", "--mpp", 0.5, "--json", "--rename", "small=inflammatory"]
    assert "'large'" in cli(*common).err
    common += ["--rename", "large=epithelial"]
    direct = json.loads(cli(*common, "--out", "report").out)
    cli("detect", "data/test/images", "--mpp", 0.5, "--out", "found")
    from_files = json.loads(cli(*common, "--predictions", "found").out)
    assert direct["split"] == "test" and direct["paper"]["f_d"] > 0.9
    assert direct["gated"]["tp"] == from_files["gated"]["tp"]
    assert direct["gated"]["mean_f_c"] == from_files["gated"]["mean_f_c"]
    low, high = direct["gated"]["ci95"]["f_d"]
    assert low <= direct["gated"]["f_d"] <= high
    assert (
        pd.read_csv("report/per-image.csv").groupby("protocol")["tp"].sum()["paper"]
        == direct["paper"]["tp"]
    )
    assert Image.open("report/confusion.png").width > 500


@pytest.mark.parametrize(
    ("name", "protocol", "tp", "f_d", "mean_f_c"),
    [
        ("consep-20x", "paper", 5774, 0.7195, 0.5792),
        ("consep-20x", "gated", 6123, 0.7630, 0.6103),
        ("brca-m2c", "paper", 7293, 0.8034, 0.5435),
        ("brca-m2c", "gated", 7766, 0.8555, 0.5686),
    ],
)
def test_mcspatnets_reference_scores(real_data, name, protocol, tp, f_d, mean_f_c):
    predictions = real_data / "mcspatnet-predictions" / name
    scores = pathcli.evaluate(real_data / name, predictions=predictions, mpp=0.5).scores[protocol]
    assert scores["tp"] == pytest.approx(tp, abs=10)
    assert (scores["f_d"], scores["mean_f_c"]) == pytest.approx((f_d, mean_f_c), abs=0.002)


def test_merging_classes_merges_a_models_calls_too(model):
    write_set(Path("data"), {"": 1})
    merged = dict.fromkeys(["small", "large", *model.config.classes], "cell")
    scores = pathcli.evaluate("data", model=model, mpp=0.5, rename=merged).scores["gated"]
    assert scores["f_c"] == {"cell": scores["f_d"]} and scores["f_d"] > 0.9


@pytest.mark.parametrize(("points", "cause"), [(5, "only a region"), (0, "no nuclei")])
def test_labels_of_part_of_an_image_are_refused(points, cause):
    Image.new("RGB", (900, 900), "pink").save("a.png")
    shapes = [
        shapely.box(0, 0, 250, 250),
        shapely.LineString([(5, 5), (800, 800)]),
        shapely.MultiPoint([(9 + i, 9) for i in range(points)]),
    ]
    Path("a.geojson").write_text(
        json.dumps([{"geometry": shape.__geo_interface__} for shape in shapes])
    )
    with pytest.raises(pathcli.InputError, match=cause):
        pathcli.evaluate(".", predictions=".", mpp=0.5)
