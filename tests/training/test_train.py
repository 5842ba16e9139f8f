import json
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from drawing import draw_tissue, write_set
from PIL import Image

import pathcli
from pathcli.datasets.augment import random_crop
from pathcli.datasets.copy_paste import copy_paste, neighbour_disagreement
from pathcli.nets.ivit import IViTConfig
from pathcli.nets.micronet import MicroNetConfig
from pathcli.nets.pgt.config import PGTConfig
from pathcli.training import loop
from pathcli.training.recipe import (
    IViTRecipe,
    MicroNetRecipe,
    PGTRecipe,
    PixelSizeRecipe,
    make_recipe,
)

TINY = """
backbone = ""
crop_px = 96
batch_size = 2
validations = 2
learning_rate = 4e-3
backbone_learning_rate = 2e-3
network = { embed_width = 32, depths = [1, 1], width = 32, ffn_width = 32, detail_width = 16 }
"""


@pytest.fixture
def data():
    Path("tiny.toml").write_text(TINY)
    return write_set(Path("data"), {"train": 4, "val": 2})


def train(data, out, **options):
    return pathcli.train(
        "pgt", data, out=out, **{"recipe": "tiny.toml", "mpp": 0.5, "steps": 10, **options}
    )


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def test_it_learns_from_nothing(cli, data):
    run = cli(
        "train",
        "pgt",
        data,
        "--recipe",
        "tiny.toml",
        "--mpp",
        0.5,
        "--steps",
        200,
        "--out",
        "m",
        "--json",
    )
    assert run.status == 0 and "training: 200/200" in run.err
    assert json.loads(run.out)["classes"] == ["large", "small"]
    assert sorted(path.name for path in Path("m").iterdir()) == [
        "README.md",
        "config.json",
        "history.csv",
        "learning-curve.png",
        "model.safetensors",
        "recipe.toml",
    ]
    assert pd.read_csv("m/history.csv")["phase"].unique().tolist() == ["pretune", "joint", "prompt"]
    unseen = write_set(Path("unseen"), {"": 2}, side=200)
    scores = pathcli.evaluate(unseen, model="m", mpp=0.5).scores["gated"]
    assert scores["f_d"] > 0.9 and scores["mean_f_c"] > 0.7


def test_an_interrupted_run_resumes_to_the_same_weights(data, monkeypatch):
    def interrupt(task, done, total):
        if done == 7:
            raise KeyboardInterrupt

    train(data, "whole")
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 1e9)
    with pytest.raises(KeyboardInterrupt):
        train(data, "broken", progress=interrupt)
    with pytest.raises(pathcli.UsageError, match="recipe differs"):
        train(data, "broken", seed=1)
    steps = []
    train(data, "broken", progress=lambda task, done, total: steps.append(done))
    assert steps[0] == 5
    assert weights("broken") == weights("whole")


def test_the_written_recipe_repeats_the_run_and_a_seed_changes_it(data):
    train(data, "first")
    pathcli.train("pgt", out="again", recipe="first/recipe.toml")
    train(data, "other", seed=1)
    assert weights("first") == weights("again") != weights("other")


def test_init_tunes_prompts_to_new_classes_with_the_backbone_frozen(data, model):
    train(data, "tuned", recipe=None, init="pgt-compact", steps=2)
    tuned = pathcli.load_model("tuned", "cpu")
    assert tuned.config.classes == ["large", "small"]
    torch.testing.assert_close(
        tuned.net.backbone.state_dict(), model.net.backbone.state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(tuned.net.prompts, model.net.prompts)


def test_sets_keep_their_own_pixel_sizes_and_no_test_split_is_read(data):
    other = write_set(Path("other"), {"train": 1, "test": 1}, side=192)
    (other / "test/labels/test0.csv").write_text("not labels")
    train([data, other], "m", mpp=[0.5, 0.25], steps=2)
    recipe = tomllib.loads(Path("m/recipe.toml").read_text())
    assert [source["mpp"] for source in recipe["data"]] == [0.5, 0.25]


def test_without_a_val_split_images_are_held_out(data):
    result = train(write_set(Path("flat"), {"": 4}), "m", steps=2)
    assert list(result["validation"]) == ["flat"]
    assert "| flat | 3 |" in Path("m/README.md").read_text()


def test_a_finished_model_is_not_overwritten(data):
    train(data, "m", steps=2)
    with pytest.raises(pathcli.UsageError, match="overwrite"):
        train(data, "m", steps=2)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("lerning_rate = 1", "lerning_rate"),
        ("batch_size = 0", "batch_size"),
        ("network = { widht = 3 }", "widht"),
        ("network = { heads = 7 }", "divide"),
        ("steps = { pretune = 5 }", "classifier"),
        ("classes = ['small']", "'large'"),
        ("= =", "cannot read"),
    ],
)
def test_a_wrong_recipe_stops_before_training(data, recipe, cause):
    Path("tiny.toml").write_text(recipe)
    with pytest.raises(pathcli.PathcliError, match=cause):
        train(data, "m")
    assert not Path("m").exists()


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[2] / "recipes").glob("*.toml")))
def test_the_committed_recipes_are_valid(path):
    if path.stem == "pixel-size":
        assert make_recipe(PixelSizeRecipe, path, {}, None).data
        return
    kind = {"pgt": PGTRecipe, "micronet": MicroNetRecipe, "ivit": IViTRecipe}[
        path.stem.split("-")[0]
    ]
    sizes = {PGTRecipe: PGTConfig, MicroNetRecipe: MicroNetConfig, IViTRecipe: IViTConfig}[kind]
    assert isinstance(
        make_recipe(kind, path, {"data": [{"path": "x"}]}, None).changed(sizes()), sizes
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_graft_is_a_copy_of_its_nucleus_in_a_gap(seed):
    pixels, nuclei = draw_tissue(240, 240, spacing=44)
    points, allowed = nuclei[["x", "y"]].to_numpy(), pd.get_dummies(nuclei["class"]).to_numpy()
    rng = np.random.default_rng(seed)
    image, places, rows = copy_paste(Image.fromarray(pixels), points, allowed, 6, 0.5, rng)
    (x, y), (own_x, own_y) = places.astype(int).T, points[rows].astype(int).T
    assert len(rows) > 1 and (pixels[y, x, 1] > 130).all()
    assert (np.asarray(image)[y, x] == pixels[own_y, own_x]).all()


def test_only_a_nucleus_unlike_its_neighbours_is_odd():
    points = np.mgrid[:5, :5].reshape(2, -1).T * 8.0
    allowed = np.tile([True, False], (25, 1))
    allowed[12], allowed[0] = (False, True), (True, True)
    odd = neighbour_disagreement(points, allowed)
    assert (odd[12], odd[0], odd[24]) == (1, 0, 0) and odd[13] == pytest.approx(1 / 6)


@pytest.mark.parametrize("seed", range(25))
def test_labels_follow_their_nuclei_through_augmentation(seed):
    pixels, nuclei = draw_tissue(150, 130)
    rng = np.random.default_rng(seed)
    crop, _, points, visible, _, hidden = random_crop(
        Image.fromarray(pixels), nuclei[["x", "y"]].to_numpy(), 96, rng
    )
    columns, rows = points[visible].astype(int).T
    assert (crop[rows, columns, 1] < np.median(crop[..., 1][~hidden]) - 15).all()
    assert not visible[((points < 0) | (points >= 96)).any(axis=1)].any()


def test_loaders_fit_into_a_containers_shared_memory(monkeypatch):
    monkeypatch.setattr(loop, "usable_cores", lambda: 16)
    monkeypatch.setattr(loop, "SHARED_MEMORY", Path())
    monkeypatch.setattr(loop.shutil, "disk_usage", lambda _: SimpleNamespace(free=64_000_000))
    sizes = (400_000, 4_000_000, 40_000_000)
    assert [loop._loaders((torch.zeros(n, dtype=torch.uint8),)) for n in sizes] == [14, 4, 0]


def test_a_model_is_pruned_steadied_and_measured_for_8_bits():
    recipe = "steadying = 1\nsteps = { joint = 2 }\n[network]\nmlp_ratio = %d\nwidth = 8"
    options = {"init": "pgt-compact", "recipe": "thin.toml", "mpp": 0.5}
    Path("thin.toml").write_text(recipe % 1)
    pathcli.train("pgt", write_set(Path("set"), {"": 2}), out="thin", **options)
    config = pathcli.load_model("thin").config
    assert (config.network.mlp_ratio, config.network.width) == (1, 96) and config.input_ranges
    assert "loss_shift" in Path("thin/history.csv").read_text()
    Path("thin.toml").write_text(recipe % 8)
    with pytest.raises(pathcli.UsageError, match="not grow"):
        pathcli.train("pgt", "set", out="wide", **options)
