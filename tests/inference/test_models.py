import json
import shutil
from pathlib import Path

import huggingface_hub
import pandas as pd
import pytest
from drawing import draw_tissue

import pathcli
from pathcli.inference.loading import DEFAULT_MODEL, SHIPPED
from pathcli.slides.sample import write_pyramid
from pathcli.training.recipe import PGTRecipe, make_recipe


@pytest.fixture
def folder():
    return Path(shutil.copytree(SHIPPED / DEFAULT_MODEL, "copy"))


def test_the_shipped_model_is_small_and_complete(folder, model):
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 15e6
    assert (folder / "README.md").exists() and (folder / "recipe.toml").exists()
    assert model.config.predicts_tumour


def test_all_shipped_weights_fit_the_budget_and_load():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*.safetensors")) < 30e6
    for config in SHIPPED.glob("*/config.json"):
        assert pathcli.load_model(config.parent.name).name == config.parent.name
        assert config.with_name("README.md").exists() and config.with_name("recipe.toml").exists()


def test_a_model_of_format_1_opens_whole(slide):
    """Release 0.1.0 saved it, and found these nuclei with it."""
    folder = Path(__file__).parents[1] / "stored" / "model-format-1"
    found, expected = pathcli.detect(slide, model=folder), pd.read_csv(folder / "nuclei.csv")
    assert len(expected) > 5
    pd.testing.assert_frame_equal(
        found.astype({"class": str}), expected, atol=0.02, check_dtype=False
    )


def test_a_model_of_format_2_sees_the_pixels_as_scanned_and_outlines_through_micro_net():
    """Release 0.3.0 saved it, and found these nuclei with it under a dim, warm lamp."""
    folder = Path(__file__).parents[1] / "stored" / "model-format-2"
    pixels = draw_tissue(150, 120)[0] * (0.9, 0.85, 0.8)
    write_pyramid(Path("dim.tiff"), pixels.astype("uint8"), 0.5)
    found = pathcli.detect("dim.tiff", model=folder, outlines=True)
    assert (found.attrs["normalisation"], found.attrs["outliner"]) == (None, "micronet-narrow")
    pd.testing.assert_frame_equal(
        found.drop(columns="outline").astype({"class": str}),
        pd.read_csv(folder / "nuclei.csv"),
        atol=0.02,
        check_dtype=False,
    )
    assert make_recipe(PGTRecipe, folder / "recipe.toml", {}, None).steps.total == 200


def test_a_name_a_folder_and_a_hub_id_load_alike(folder, model, monkeypatch):
    asked = []

    def download(repo, revision, allow_patterns):
        asked.append((repo, revision))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for name in (DEFAULT_MODEL, folder, "hf://lab/nuclei@v2"):
        assert pathcli.load_model(name).sha256 == model.sha256
    assert asked == [("lab/nuclei", "v2")]


def test_a_hub_models_commit_is_recorded_and_pins_it(folder, slide, monkeypatch):
    asked, snapshot = [], folder.rename("0123abcd")

    def download(repo, revision, allow_patterns):
        asked.append(revision)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert pathcli.detect(slide, model="hf://lab/nuclei").attrs["model_revision"] == "0123abcd"
    recipe = make_recipe(PGTRecipe, None, {"init": "hf://lab/nuclei", "data": [{"path": "x"}]}, 1)
    pathcli.load_model(recipe.init)
    assert asked == [None, None, "0123abcd"]


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(pathcli.ModelError, match=DEFAULT_MODEL):
        pathcli.load_model("nonesuch")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 4}, "upgrade"),
        ({"threshold": 7}, "threshold"),
        ({"classes": ["a"]}, "colour"),
        ({"network": {"width": 64}}, "does not fit"),
        ({"network": {"window": 0}}, "sizes"),
    ],
)
def test_a_wrong_config_names_the_cause(folder, change, cause):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(pathcli.ModelError, match=cause):
        pathcli.load_model(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_file_is_refused(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(pathcli.ModelError, match="whole"):
        pathcli.load_model(folder)
