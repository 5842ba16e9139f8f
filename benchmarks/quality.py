"""The evidence for the quality checks.

python benchmarks/quality.py blur      # what blur costs, and how much of it is left out
python benchmarks/quality.py alarms    # what the checks make of the real sets in data/
python benchmarks/quality.py cost      # the time that the survey adds to detect
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import gaussian_filter
from speed import PATHCLI, run, write_slide

import pathcli
from pathcli.datasets.layouts import find_layout
from pathcli.datasets.regions import find_regions
from pathcli.datasets.source import Source
from pathcli.runtime.journal import NO_JOURNAL
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import PixelSize
from pathcli.slides.view import View
from pathcli.survey.survey import Input, open_survey, survey

SETS = {"brca-m2c": 0.5, "consep-20x": 0.5, "consep-40x": 0.25, "crchisto": 0.5}
SETS |= {"monuseg": 0.25, "ocelot": 0.5, "ocelot-areas": 0.995}


def blur(model):
    clean = None
    for um in (0, 0.75, 1, 1.25, 1.5, 2):
        with tempfile.TemporaryDirectory() as folder:
            for name in ("brca-m2c", "consep-20x"):
                for image, labels in find_layout(Path("data", name)).split("val"):
                    pixels = gaussian_filter(
                        np.array(Image.open(image), float), 2 * um, axes=(0, 1)
                    )
                    Image.fromarray(np.uint8(pixels.round())).save(f"{folder}/{image.stem}.bmp")
                    shutil.copy(labels, folder)
            every, checked = (
                pathcli.evaluate(folder, model=model, mpp=0.5, unchecked=own).scores
                for own in (True, False)
            )
        gated = every["gated"]
        clean = clean or gated["f_d"]
        left_out = checked["left_out"]["labels"] / (gated["tp"] + gated["fn"])
        print(
            f"{um} µm: {gated['f_d'] / clean:.1%} of clean F_d unchecked; {left_out:.1%} left out"
        )


def alarms(model):
    images = [
        (image, mpp)
        for name, mpp in SETS.items()
        for split in ("train", "val")
        for image in find_layout(Path("data", name)).images.get(split, ())
    ]
    for name in ("glas", "prcc-fields"):
        regions = find_regions(Source(path=f"data/{name}"), [])
        images += [(own.image, own.mpp) for own in regions if own.split != "test"]
    rows = []
    for image, mpp in images:
        with open_slide(image) as slide:
            found = survey(Input(image), View(slide, PixelSize(mpp, mpp, "flag"), 0.5), [model])
            report = found.report()
        rows.append({"image": image, "refusal": found.refusal, **report["excluded_mm2"]})
        rows[-1] |= {"tissue": report["tissue_mm2"]}
    table = pd.DataFrame(rows)
    total = table[["tissue", "blur", "ink"]].sum()
    print(table[table["refusal"].notna() | (table["blur"] + table["ink"] > 0)].to_string())
    print(f"{table['refusal'].count()} of {len(table)} images are refused")
    print(
        *(
            f"{total[k] / total.sum():.2%} of the tissue is left out for {k}"
            for k in ("blur", "ink")
        ),
        sep="\n",
    )


def cost(model):
    for area, pyramid in ((0.25, True), (4, True), (16, True), (4, False)):
        with tempfile.TemporaryDirectory() as folder:
            slide = Path(folder, "slide.tiff")
            write_slide(slide, area, Path("data/monuseg/val/images"), pyramid=pyramid)
            started = time.perf_counter()
            with open_survey(Input(slide), [model], NO_JOURNAL) as found:
                found.report()
            own = time.perf_counter() - started
            whole = run(*PATHCLI, "detect", slide, "--out", folder, "--quiet")[0]
        print(f"{area} mm², {pyramid=}: {own:.2f} s of {whole:.1f} s, +{own / (whole - own):.1%}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["blur", "alarms", "cost"])
parser.add_argument("--model")
options = parser.parse_args()
{"blur": blur, "alarms": alarms, "cost": cost}[options.part](pathcli.load_model(options.model))
