"""How many nuclei stay the same when the same tissue is stored, scaled or placed differently.

python benchmarks/same_tissue.py data/slides/cmu-1-small-region.svs --mpp 0.499

Two nuclei are the same if each is the other's nearest, within 2 µm. The share is of both results.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.spatial import KDTree

import pathcli
from pathcli.slides.opening import open_slide

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from slide_files import LOSSLESS

STORED = ["rgba.PNG", "16-bit.tif", "planar.ome.tif", "pyramid.tiff"]
SEAM_STEP_UM, SEAM_UM = 272, 8  # of pgt-compact's tiles


def unpaired(first, second):
    """A flag for each nucleus of both."""
    flags = []
    for own, other in ((first, second), (second, first)):
        distance, nearest = KDTree(other).query(own)
        back = KDTree(own).query(other[nearest])[1]
        flags.append((distance > 2) | (back != np.arange(len(own))))
    return np.concatenate(flags)


def on_seam(points):
    from_seam = np.abs(points - SEAM_STEP_UM * np.maximum(1, (points / SEAM_STEP_UM).round()))
    return (from_seam < SEAM_UM).any(axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--mpp", type=float, required=True)
    parser.add_argument("--model")
    options = parser.parse_args()
    model, mpp, rng = (
        pathcli.load_model(options.model, "cpu"),
        options.mpp,
        np.random.default_rng(0),
    )
    in_floats = replace(model, config=model.config.model_copy(update={"input_ranges": {}}))
    changed = defaultdict(list)

    def nuclei(pixels, name="one-strip.tif", mpp=mpp, model=model):
        with tempfile.TemporaryDirectory() as folder:
            LOSSLESS[name](Path(folder, name), np.asarray(pixels))
            table = pathcli.detect(Path(folder, name), model=model, mpp=mpp)
        return table[["x", "y"]].to_numpy() * mpp

    for path in options.images:
        with open_slide(path) as slide:
            image = slide.read((0, 0), 0, slide.size)
        plain = nuclei(image, "rgb.png")
        for name in STORED:
            changed[name].append(unpaired(plain, nuclei(image, name)))
        changed["in float32"].append(unpaired(plain, nuclei(image, model=in_floats)))
        size = [round(side * mpp / 0.23) for side in image.size]
        fine = nuclei(image.resize(size, Image.Resampling.BICUBIC), mpp=0.23)
        changed["at 0.23 µm/px"].append(unpaired(plain, fine))
        for left, top in rng.integers(1, 200 / mpp, (3, 2)):
            moved = nuclei(np.pad(image, ((top, 0), (left, 0), (0, 0)), constant_values=255))
            shift = np.array([left, top]) * mpp
            flags, places = unpaired(plain, moved - shift), np.vstack([plain, moved - shift])
            seam = on_seam(places) | on_seam(places + shift)
            changed["moved"].append(flags)
            changed["moved, within 8 µm of either's seams"].append(flags[seam])
            changed["moved, elsewhere"].append(flags[~seam])
    for name, flags in changed.items():
        worst = min(1 - own.mean() for own in flags if len(own))
        flags = np.concatenate(flags)
        print(f"{name}: {1 - flags.mean():.2%} of {len(flags):,}; at worst {worst:.2%}")


if __name__ == "__main__":
    main()
