"""Slides and data sets that the tests draw for themselves."""

import json

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFilter

from pathcli.nuclei.matching import match_gated

LOOKS = {"small": (5, (55, 25, 105)), "large": (7, (110, 65, 150))}  # radius in px, colour


SPACINGS = {"crowded": 20, "sparse": 34}
TINY_IVIT = """
batch_size = 4
learning_rate = 4e-3
folds = 2
min_nuclei = 10
threshold = 0.6
network = { width = 16, layers = 1, heads = 2, mlp_width = 16 }
selection = { keep = "all", window_um = 60, top = 12 }
"""


def draw_tissue(width, height, seed=0, spacing=26):
    """Nuclei on pink at 0.5 µm/px, and their table."""
    rng = np.random.default_rng(seed)
    grid = np.mgrid[spacing // 2 : width - 8 : spacing, spacing // 2 : height - 8 : spacing]
    points = grid.reshape(2, -1).T + rng.uniform(-0.15, 0.15, (grid[0].size, 2)) * spacing
    names = rng.choice(list(LOOKS), len(points))
    image = Image.new("RGB", (4 * width, 4 * height), (232, 175, 208))
    for (x, y), name in zip(4 * points, names, strict=True):
        radius, colour = LOOKS[name]
        r = 4 * min(radius, spacing / 3)
        ImageDraw.Draw(image).ellipse((x - r, y - r, x + r, y + r), colour)
    smooth = np.asarray(image.reduce(4).filter(ImageFilter.GaussianBlur(0.6)))
    pixels = (smooth + rng.normal(0, 6, (height, width, 1))).clip(0, 255).astype(np.uint8)
    return pixels, pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "class": names})


def write_set(root, splits, side=96):
    """`splits` maps a folder name, or "" for none, to its number of images."""
    for number, (split, count) in enumerate(splits.items()):
        for kind in ("images", "labels"):
            (root / split / kind).mkdir(parents=True)
        for index in range(count):
            pixels, nuclei = draw_tissue(side, side, seed=100 * number + index)
            Image.fromarray(pixels).save(root / split / "images" / f"{split}{index}.png")
            nuclei.to_csv(root / split / "labels" / f"{split}{index}.csv", index=False)
    return root


def draw_masks(nuclei, size):
    """The instance and class masks of drawn nuclei."""
    instances, classes = np.zeros((2, *size[::-1]), np.int32)
    y, x = np.mgrid[: size[1], : size[0]] + 0.5
    for number, (own_x, own_y, name) in enumerate(nuclei.itertuples(index=False), start=1):
        inside = np.hypot(x - own_x, y - own_y) < LOOKS[name][0]
        instances[inside], classes[inside] = number, list(LOOKS).index(name) + 1
    return instances, classes


def save_region(path, kind, seed=0, side=190):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(draw_tissue(side, side, seed, SPACINGS[kind])[0]).save(path)
    return path


def write_regions(root, splits):
    """`splits` maps a split to its number of patients in each class."""
    rows = []
    for split, count in splits.items():
        for kind in SPACINGS:
            for index in range(count):
                name = f"{split}-{kind}-{index}"
                save_region(root / f"{name}.png", kind, seed=len(rows))
                rows.append((f"{name}.png", kind, name, 0.5, split))
    table = pd.DataFrame(rows, columns=["image", "label", "patient", "mpp", "split"])
    table.to_csv(root / "labels.csv", index=False)
    return root


def surveyed(view):
    from pathcli.survey.survey import Input, survey

    return survey(Input(view.slide.path, unchecked=True), view, [])


def collection(*features):
    """Each feature is a shapely shape and its properties."""
    listed = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}
        for shape, properties in features
    ]
    return json.dumps({"type": "FeatureCollection", "features": listed})


def agreement(first, second, radius=4):
    """The share of two tables' nuclei that pair up."""
    pairs = match_gated(first[["x", "y"]].to_numpy(), second[["x", "y"]].to_numpy(), radius)
    return 2 * len(pairs) / (len(first) + len(second))
