import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from drawing import TINY_IVIT, draw_tissue, save_region, write_regions, write_set
from PIL import Image
from sklearn import metrics

import pathcli
from pathcli.datasets.regions import find_regions
from pathcli.datasets.source import Source
from pathcli.evaluation.calls import score_calls
from pathcli.evaluation.folds import fit_logit_scale, patient_folds
from pathcli.inference.stage import Stage
from pathcli.inference.windows import Evidence
from pathcli.nets.ivit import IViT, IViTConfig, Tokens
from pathcli.nuclei.patches import read_patches
from pathcli.nuclei.tokens import Selection, choose_nuclei, in_windows
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import PixelSize
from pathcli.slides.view import View


def tokens(count):
    return Tokens(
        torch.randint(255, (1, count, 64, 64, 3), dtype=torch.uint8),
        torch.rand(1, count, 2) * 600,
        torch.randint(4, (1, count)),
        torch.randn(1, count, 2),
        torch.ones(1, count, dtype=torch.bool),
    )


@pytest.fixture
def net():
    torch.manual_seed(0)
    net = IViT(IViTConfig(), classes=2, window_px=640, measurements=2).eval()
    for table in (net.rows, net.columns, net.grades):
        torch.nn.init.normal_(table)
    return net


def labelled(labels, patients):
    return [
        SimpleNamespace(label=label, region=SimpleNamespace(patient=str(patient)))
        for label, patient in zip(labels, patients, strict=True)
    ]


def test_the_paper_size_has_a_million_parameters():
    net = IViT(IViTConfig(width=84, layers=12, heads=12), 2, window_px=2000, measurements=0)
    assert sum(p.numel() for p in net.parameters()) == pytest.approx(1.0e6, rel=0.02)


def test_padding_and_order_change_nothing(net):
    padded = tokens(9)
    padded.valid[:, 5:] = False
    logits, attention = net(padded)
    shuffled = Tokens(*(field[:, [3, 0, 4, 1, 2]] for field in padded))
    torch.testing.assert_close(net(shuffled)[0], logits)
    assert not attention[:, 5:].any() and attention[:, :5].all()


@pytest.mark.parametrize("axis", [0, 1])
def test_each_axis_has_its_own_position_table(net, axis):
    given = tokens(5)
    (net.rows if axis == 0 else net.columns).data.zero_()
    before = net(given)[0]
    given.positions[..., 1 - axis] += 40
    torch.testing.assert_close(net(given)[0], before)
    given.positions[..., axis] += 40
    assert not torch.allclose(net(given)[0], before)


def test_a_patch_on_the_border_stays_centred():
    pixels = np.full((100, 120, 3), 200, np.uint8)
    pixels[2:4, 116:118] = 0
    Image.fromarray(pixels).save("a.png")
    with open_slide(Path("a.png")) as slide:
        view = View(slide, PixelSize(0.25, 0.25, "flag"), 0.25)
        patch = read_patches(view, pd.DataFrame({"x": [117 / 4], "y": [3 / 4]}))[0]
    assert np.argwhere(patch[..., 0] == 0).tolist() == [[31, 31], [31, 32], [32, 31], [32, 32]]


def test_nuclei_are_dropped_and_sorted_by_grade_then_size():
    nuclei = pd.DataFrame(
        {
            "x": [0.0, 10, 20, 30],
            "y": 0.0,
            "class": ["grade 1", "endothelial", "grade 3", "grade 1"],
            "tumour_probability": [0.99, 0.6, 0.2, 0.95],
            "area_um2": [20, 90, 10, 30],
            "major_axis_um": 5,
            "minor_axis_um": 4,
        }
    )

    def order(grades, **settings):
        return choose_nuclei(nuclei, (1, 1), grades, Selection(**settings)).index.tolist()

    assert order({"grade 1": 1, "grade 3": 3}) == [2, 3, 0]
    assert order({}) == [3, 0, 1] and order({}, keep="all") == [3, 0, 1, 2]
    assert order({}, keep=["endothelial"]) == [1]


@pytest.mark.parametrize("seed", range(10))
def test_windows_hold_each_nucleus_once(seed):
    rng = np.random.default_rng(seed)
    points = rng.uniform(0, rng.uniform(1, 900, 2), (rng.integers(1, 300), 2))
    windows = in_windows(points, 160)
    assert sorted(np.concatenate(windows)) == list(range(len(points)))
    assert all(np.ptp(points[w], axis=0).max() <= 160 and (np.diff(w) > 0).all() for w in windows)


@pytest.mark.parametrize("seed", range(6))
def test_scores_agree_with_scikit_learn(seed):
    rng, classes = np.random.default_rng(seed), ["a", "b", "c"][: 2 + seed % 2]
    truth = np.arange(40) % len(classes)
    logits = (np.eye(len(classes))[truth] + rng.normal(0, 1, (40, len(classes)))).round()
    evidence = [Evidence(row, 5, 5) for row in logits]
    scores = score_calls(labelled(truth, np.arange(40) // 4), evidence, classes)["by_region"]
    chances, calls = torch.tensor(logits).softmax(dim=1).numpy().round(9), logits.argmax(axis=1)
    auc = metrics.roc_auc_score(np.eye(len(classes))[truth], chances)
    assert scores["auc"] == pytest.approx(auc, abs=0.005)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(truth, calls))
    theirs = metrics.precision_recall_fscore_support(truth, calls)
    for name, values in zip(("precision", "recall", "f1"), theirs, strict=False):
        assert list(scores[name].values()) == pytest.approx(values, abs=1e-4)
    assert scores["ci95"]["accuracy"][0] < scores["accuracy"] < scores["ci95"]["accuracy"][1]


@pytest.mark.parametrize("seed", range(6))
def test_folds_keep_patients_apart_and_classes_together(seed):
    patients = np.random.default_rng(seed).permutation(np.arange(60) % 19)
    folds = patient_folds(labelled(patients % 2, patients), 5, seed)
    table = pd.DataFrame({"patient": patients, "label": patients % 2, "fold": folds})
    assert (table.groupby("patient")["fold"].nunique() == 1).all()
    assert table.groupby("fold")["label"].nunique().tolist() == [2] * 5


def test_calibration_distrusts_a_model_that_guesses():
    truth = np.arange(20) % 2
    regions = labelled(truth, range(20))

    def confidence(calls):
        scale = fit_logit_scale(regions, [Evidence(9 * np.eye(2)[c], 5, 5) for c in calls])
        return 1 / (1 + np.exp(-9 * scale))

    assert confidence(np.arange(20) // 10) == pytest.approx(0.5, abs=0.01)
    assert confidence(truth) == pytest.approx(11 / 12, abs=0.01)


def test_it_learns_and_is_scored_beside_the_baseline(cli, crowding):
    assert crowding.result["validation"]["2 folds, by patient"]["n"] == 6
    run = cli("eval", crowding.data, "--model", crowding.model, "--out", "report")
    scores = json.loads(Path("report/scores.json").read_text())
    assert run.status == 0 and "baseline" in run.out and "4 of 4" in run.out
    assert scores["split"] == "test" and scores["notes"] == []
    assert scores["by_region"]["accuracy"] == scores["baseline"]["by_patient"]["accuracy"] == 1
    assert len(pd.read_csv("report/per-image.csv")) == 4 and Path("report/confusion.png").exists()


def test_scoring_on_training_images_says_so_and_folds_leave_the_test_split_alone(crowding):
    seen = pathcli.evaluate(crowding.data, model=crowding.model, split="train").scores
    assert "trained on 6 of these 6" in seen["notes"][0]
    folded = pathcli.evaluate(crowding.data, model=crowding.model, folds=2).scores
    assert (folded["split"], folded["notes"]) == ("train", [])
    assert folded["by_region"] == crowding.result["validation"]["2 folds, by region"]


def test_nuclei_are_found_once_and_a_run_resumes(crowding, monkeypatch):
    def interrupt(task, done, total):
        if (task, done) == ("fold 2", 20):
            raise KeyboardInterrupt

    monkeypatch.setattr(Stage, "measure", None)
    options = {"out": "again", "recipe": crowding.model / "recipe.toml"}
    with pytest.raises(KeyboardInterrupt):
        pathcli.train("ivit", progress=interrupt, **options)
    pathcli.train("ivit", **options)
    assert pathcli.load_model("again").sha256 == pathcli.load_model(crowding.model).sha256
    assert not list(Path("again").glob("*.pt"))


def test_a_pretrained_patch_cnn_is_frozen_and_can_be_inherited(crowding):
    write_set(Path("nuclei"), {"": 2}, side=160)
    pretraining = '[pretraining]\nsteps = 4\ndata = [{ path = "nuclei", mpp = 0.5 }]'
    Path("a.toml").write_text(TINY_IVIT + pretraining)
    Path("b.toml").write_text(TINY_IVIT)
    pathcli.train("ivit", crowding.data, out="a", recipe="a.toml", steps=2)
    pathcli.train("ivit", crowding.data, out="b", recipe="b.toml", steps=3, init="a", seed=1)
    a, b = (pathcli.load_model(name).net for name in "ab")
    assert torch.equal(a.cnn.fc.weight, b.cnn.fc.weight)
    assert not torch.equal(a.from_patch.weight, b.from_patch.weight)


def test_a_model_knows_its_nucleus_stage(crowding):
    shutil.copytree(crowding.model, "model")
    config = Path("model/detector/config.json")
    config.write_text(config.read_text() + " ")
    with pytest.raises(pathcli.ModelError, match="nucleus models"):
        pathcli.load_model("model")


def test_a_recipe_may_name_the_outliner(crowding):
    Path("r.toml").write_text(f'{TINY_IVIT}outliner = "micronet-narrow"')
    pathcli.train("ivit", crowding.data, out="m", recipe="r.toml", steps=1)
    assert pathcli.load_model("m").config.outliner.name == "micronet-narrow"
    assert pathcli.load_model(crowding.model).config.outliner is None


def test_regions_without_tumour_name_the_setting():
    data = write_regions(Path("data"), {"train": 2})
    for path in data.glob("*sparse*"):
        Image.fromarray(draw_tissue(5, 5)[0]).resize((99, 99)).save(path)
    with pytest.raises(pathcli.InputError, match="keep"):
        pathcli.train("ivit", data, out="m", unchecked=True)


def test_folders_give_classes_patients_and_splits():
    for name in ("train/=a b/p1/x", "train/Ω/TCGA-AA-0001-DX1", "Test/Ω/y"):
        save_region(Path("set", f"{name}.png"), "sparse", side=40)
    notes = []
    found = [region[1:4] for region in find_regions(Source(path="set"), notes)]
    assert found[1:] == [("=a b", "p1", "train"), ("Ω", "TCGA-AA-0001", "train")]
    assert found[0][::2] == ("Ω", "test") and "1 images name no patient" in notes[0]


def test_the_prcc_archive_needs_no_lists_or_masks():
    save_region(Path("prcc/2/TCGA-AA-0001-01Z.9-F/1_2_2000.png"), "sparse", side=40)
    (region,) = find_regions(Source(path="prcc"), [])
    assert region[1:] == ("type 2", "TCGA-AA-0001", "all", 0.25, None)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("b.png,x,train", "no image 'b.png'"),
        ("a.png,,train", "one label"),
        ("a.png,x,train\na.png,y,test", "one label"),
        ("a.png,x,tarin", "tarin"),
    ],
)
def test_a_wrong_list_names_its_line(rows, cause):
    save_region(Path("set/a.png"), "sparse", side=40)
    Path("set/labels.csv").write_text(f"Image,Label,Split\n{rows}")
    with pytest.raises(pathcli.InputError, match=f"line .*{cause}"):
        find_regions(Source(path="set"), [])


def test_a_split_is_never_overlooked():
    save_region(Path("prcc/Testing/2/TCGA-AA-0001-01Z.9/1_2_2000.png"), "sparse", side=40)
    assert find_regions(Source(path="prcc"), [])[0].split == "test"
    Path("labels.csv").write_text("image,label,set\na.png,x,test")
    with pytest.raises(pathcli.InputError, match="'set' holds it"):
        find_regions(Source(path="labels.csv"), [])


def test_a_set_of_nuclei_without_its_labels_is_not_taken_for_regions():
    save_region(Path("set/images/a.png"), "sparse", side=40)
    with pytest.raises(pathcli.InputError, match="no CSV or GeoJSON"):
        pathcli.evaluate("set", mpp=0.5)


def test_it_trains_in_half_precision(net):
    with torch.autocast("cpu", torch.bfloat16):
        logits, _ = net.train()(tokens(7))
    logits[0, 0].backward()
    assert logits.dtype == torch.float32 and net.from_measurements.grad.isfinite().all()
