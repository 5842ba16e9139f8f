"""How often the pixel size read from a picture is right, on images that it was not fitted to.

python benchmarks/pixel_size.py [--split test]
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image

from pathcli import InputError
from pathcli.datasets.layouts import find_layout
from pathcli.slides.opening import open_slide
from pathcli.survey.pixel_size import estimate_pixel_size

SETS = {"brca-m2c": 0.5, "consep-40x": 0.25, "monuseg": 0.25, "ocelot": 0.5}
SHOWN_AT = {"40x": 0.25, "20x": 0.5, "10x": 1.0}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--split", default="val", help="test also takes prcc-fields")
split = parser.parse_args().split


def outcome(image, truth):
    with tempfile.TemporaryDirectory() as folder:
        image.save(path := Path(folder, "image.bmp"))
        try:
            with open_slide(path) as slide:
                return "right" if estimate_pixel_size(slide).mpp == truth else "wrong"
        except InputError:
            return "refused"


images = [
    (name, path, mpp)
    for name, mpp in SETS.items()
    for path in find_layout(Path("data", name)).images.get(split, ())
]
if split == "test":
    fields = pd.read_csv("data/prcc-fields/labels.csv")
    images += [("prcc-fields", f"data/prcc-fields/{f.image}", f.mpp) for f in fields.itertuples()]
rows = []
for name, path, own in images:
    image = Image.open(path).convert("RGB")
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
print(pd.crosstab(table["shown at"], table["outcome"]))
