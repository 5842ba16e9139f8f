"""How often the pixel size read from a picture is right, and a wrong recorded one is refused.

python benchmarks/pixel_size.py [--split test]
"""

import argparse
import math
import tempfile
from contextlib import contextmanager
from itertools import cycle, product
from pathlib import Path

import pandas as pd
from PIL import Image

from pathcli import InputError
from pathcli.datasets.layouts import find_layout
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import COARSEST_MPP, FINEST_MPP, PixelSize
from pathcli.slides.view import View
from pathcli.survey.pixel_size import check_pixel_size, estimate_pixel_size
from pathcli.survey.tissue import read_overview

SETS = {"brca-m2c": 0.5, "consep-40x": 0.25, "monuseg": 0.25, "ocelot": 0.5}
CHECKED_TOO = {"consep-20x": 0.5, "crchisto": 0.5, "ocelot-areas": 0.995}
SHOWN_AT = {"40x": 0.25, "20x": 0.5, "10x": 1.0}
RECORDED = {"true": 1, "half": 0.5, "twice": 2}
FIELD_UM = 500

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--split", default="val", help="test also takes prcc-fields")
split = parser.parse_args().split


@contextmanager
def as_slide(image):
    with tempfile.TemporaryDirectory() as folder:
        image.save(path := Path(folder, "image.bmp"))
        with open_slide(path) as slide:
            yield slide


def outcome(image, truth):
    try:
        with as_slide(image) as slide:
            return "right" if estimate_pixel_size(slide).mpp == truth else "wrong"
    except InputError:
        return "refused"


def is_refused(image, recorded):
    try:
        with as_slide(image) as slide:
            view = View(slide, PixelSize(recorded, recorded, "file"), recorded)
            check_pixel_size(view, read_overview(view))
    except InputError:
        return True
    return False


def mosaic(paths, mpp):
    """A field of 0.25 mm², filled with the images in turn."""
    pictures = cycle(Image.open(path).convert("RGB") for path in paths)
    side, step = math.ceil(FIELD_UM / mpp), min(Image.open(paths[0]).size)
    field = Image.new("RGB", (side, side), "white")
    for corner in product(range(0, side, step), repeat=2):
        field.paste(next(pictures), corner)
    return field


images = [
    (name, path, mpp)
    for name, mpp in (SETS | CHECKED_TOO).items()
    for path in find_layout(Path("data", name)).images.get(split, ())
]
for name in ("prcc-fields", "glas"):
    fields = pd.read_csv(f"data/{name}/labels.csv")
    fields = fields.assign(split=fields.get("split", "test")).query("split == @split")
    images += [(name, f"data/{name}/{f.image}", f.mpp) for f in fields.itertuples()]

rows, checks = [], []
for name, path, own in images:
    image = Image.open(path).convert("RGB")
    alike = [other for kind, other, mpp in images if (kind, mpp) == (name, own)]
    start, fields = alike.index(path), {"as it is": image}
    is_large = image.width * image.height * own**2 >= FIELD_UM**2
    fields["0.25 mm² or more"] = image if is_large else mosaic(alike[start:] + alike[:start], own)
    for (kind, field), (recorded, factor) in product(fields.items(), RECORDED.items()):
        if FINEST_MPP <= own * factor <= COARSEST_MPP:  # any other is refused unseen
            checks.append((kind, recorded, f"{own:.2f}", is_refused(field, own * factor)))
    if name not in (*SETS, "prcc-fields"):
        continue
    if own > 0.7:
        rows.append((f"{own:.2f} µm/px", name, outcome(image, own)))
        continue
    for shown, mpp in SHOWN_AT.items():
        size = [round(side * own / mpp) for side in image.size]
        rows.append((shown, name, outcome(image.resize(size, Image.Resampling.LANCZOS), mpp)))
    if own < 0.2:
        rows.append(("40x, as scanned", name, outcome(image, 0.25)))
table = pd.DataFrame(rows, columns=["shown at", "set", "outcome"])
print(pd.crosstab([table["shown at"], table["set"]], table["outcome"]), end="\n\n")
print(pd.crosstab(table["shown at"], table["outcome"]), end="\n\n")
table = pd.DataFrame(checks, columns=["field", "recorded", "µm/px", "refused"])
print(table.groupby(["field", "recorded", "µm/px"])["refused"].agg(refused="sum", of="size"))
