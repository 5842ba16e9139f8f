"""Time `subtype`, `classify`, `--outlines` and `--preview`, on a region and on a slide.

python benchmarks/commands.py --images data/monuseg/val/images
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from speed import PATHCLI, apart, run, write_slide


def save_as_png(slide, path):
    import tifffile
    from PIL import Image

    Image.fromarray(tifffile.imread(slide)).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--area", type=float, default=4, help="mm² of the slide")
    parser.add_argument("--images", type=Path, help="a folder of 40x fields to build them from")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name, area in (("region.tiff", 0.25), ("slide.tiff", options.area)):
            apart(write_slide, Path(folder, name), area, options.images)
        os.chdir(folder)
        apart(save_as_png, "region.tiff", "region.png")
        commands = ["subtype region.png", "subtype region.png --mpp 0.25 --preview"]
        for name in ("region.tiff", "slide.tiff"):
            commands += [
                f"detect {name} --preview --out cells.csv",
                f"subtype {name}",
                f"detect {name} --outlines --out cells.geojson",
                f"classify {name} --cells cells.geojson --out typed.geojson",
            ]
        for command in commands:
            seconds, peak_gb, _ = run(*PATHCLI, *command.split(), "--quiet")
            print(f"{command}: {seconds:.1f} s, {peak_gb:.2f} GB")
        for call in ("subtype('slide.tiff')", "classify('slide.tiff', 'cells.geojson')"):
            seconds, peak_gb, _ = run(sys.executable, "-c", f"import pathcli; pathcli.{call}")
            print(f"pathcli.{call}: {seconds:.1f} s, {peak_gb:.2f} GB")
        os.chdir(Path(folder).parent)


if __name__ == "__main__":
    main()
