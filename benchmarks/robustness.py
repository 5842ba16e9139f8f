"""The share of its clean gated scores that a model keeps under other lamps, stains and focus.

python benchmarks/robustness.py data/brca-m2c data/consep-20x --mpp 0.5
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

import pathcli
from pathcli.datasets.layouts import find_layout
from pathcli.slides.normalisation import STAINS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+", type=Path)
parser.add_argument("--mpp", type=float, required=True)
parser.add_argument("--model")
options = parser.parse_args()
model = pathcli.load_model(options.model)


def lamp(*gains):
    return lambda pixels: pixels * gains


def stain(haematoxylin, eosin):
    mixing = np.linalg.inv(STAINS) @ np.diag([haematoxylin, eosin, 1]) @ STAINS
    return lambda pixels: 256 * np.exp(np.log((pixels + 1) / 256) @ mixing) - 1


def blur(um):
    return lambda pixels: gaussian_filter(pixels, um / options.mpp, axes=(0, 1))


LAMPS = [(0.5, 0.5, 0.5), (1, 0.75, 0.5), (0.5, 0.75, 1), (1, 0.5, 1), (0.5, 1, 0.5)]
CHANGES = {
    **{f"Channel gains {', '.join(map(str, gains))}": lamp(*gains) for gains in LAMPS},
    **{f"Haematoxylin × {times}": stain(times, 1) for times in (0.3, 1.7)},
    **{f"Eosin × {times}": stain(1, times) for times in (0.3, 1.7)},
    **{f"Blur of {um} µm": blur(um) for um in (0.5, 0.75, 1.0)},
}


def score(data, change):
    with tempfile.TemporaryDirectory() as folder:
        for image, labels in find_layout(data).split("val"):
            pixels = change(np.asarray(Image.open(image).convert("RGB"), float))
            changed = Image.fromarray(np.rint(pixels).clip(0, 255).astype(np.uint8))
            changed.save(Path(folder, f"{image.stem}.png"), compress_level=1)
            shutil.copy(labels, folder)
        gated = pathcli.evaluate(folder, model=model, mpp=options.mpp).scores["gated"]
    return np.array([gated["f_d"], gated["mean_f_c"]])


def show(*cells):
    print("|", " | ".join(cells), "|", flush=True)


clean = [score(data, lamp(1, 1, 1)) for data in options.data]
show("Change", *(f"`{data.name}`, F_d / mean F_c" for data in options.data))
show(*["---"] * (1 + len(clean)))
show("None", *("{:.3f} / {:.3f}".format(*own) for own in clean))
for name, change in CHANGES.items():
    kept = (score(data, change) / own for data, own in zip(options.data, clean, strict=True))
    show(name, *("{:.1%} / {:.1%}".format(*own) for own in kept))
