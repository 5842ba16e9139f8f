from pathlib import Path

import pytest

from pathcli import InputError
from pathcli.datasets.layouts import find_layout


def splits(files):
    for name, text in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(text)
    layout = find_layout(Path("set"))
    return {
        split: [(f.image.name, f.labels.name) for f in layout.split(split)]
        for split in layout.images
    }


def empty(*names):
    return dict.fromkeys(names, "")


def test_consep():
    files = empty(
        "Train/Images/a.png",
        "Train/Labels/a.mat",
        "Train/Overlay/a.png",
        "Test/Images/b.png",
        "Test/Labels/b.mat",
    )
    assert splits(files) == {"train": [("a.png", "a.mat")], "test": [("b.png", "b.mat")]}


def test_brca_m2c():
    files = empty(
        "images/a_0.98.png",
        "labels/a_0.98_gt_class_coords.txt",
        "labels/a_0.98_gt_dots.npy",
        "images/b.png",
    )
    assert splits(files | {"brca_ds_val.txt": "a_0.98.png\n"}) == {
        "val": [("a_0.98.png", "a_0.98_gt_class_coords.txt")]
    }


def test_lizard():
    labels = "lizard_labels/Lizard_Labels"
    files = empty(
        "lizard_images1/Lizard_Images1/a.png",
        "Lizard_Images2/b.png",
        f"{labels}/Labels/a.mat",
        f"{labels}/Labels/b.mat",
    )
    files[f"{labels}/info.csv"] = "Filename,Source,Split\na,crag,1\nb,glas,3\n"
    assert splits(files) == {"train": [("a.png", "a.mat")], "test": [("b.png", "b.mat")]}


def test_labels_beside_their_images():
    files = empty("a.v1.TIF", "a.v1.geojson", "._a.v1.TIF", "notes.csv")
    assert splits(files) == {"all": [("a.v1.TIF", "a.v1.geojson")]}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a.png", "b.png", "a.csv"], "such as b"),
        (["a.png", "a.csv", "a.geojson"], "same name"),
        (["a.csv"], "no images"),
    ],
)
def test_a_muddle_is_named(names, cause):
    with pytest.raises(InputError, match=cause):
        splits(empty(*names))
