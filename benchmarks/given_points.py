"""How well a model types nuclei at their labelled points, with detection taken out.

python benchmarks/given_points.py data/ocelot --mpp 0.5
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from pathcli import load_model
from pathcli.nuclei.table import points_of
from pathcli.slides.slide import open_slide
from pathcli.slides.tiles import tile_around
from pathcli.slides.view import Box, View
from pathcli.training.examples import allowed_classes, load_examples
from pathcli.training.layouts import find_layout
from pathcli.training.metrics import class_indices
from pathcli.training.recipe import Source

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--mpp", type=float)
parser.add_argument("--model")
options = parser.parse_args()

model = load_model(options.model, "cpu")
classes, step = model.config.classes, model.config.network.size_step_px
source = Source(path=options.data, mpp=options.mpp)
rows = []
for example in load_examples(source, find_layout(Path(options.data)), "val"):
    with open_slide(example.image) as slide:
        view = View(slide, example.pixel_size, model.config.mpp)
        box = tile_around(Box(0, 0, view.width, view.height), view, step).box
        pixels = view.read(box)
    points = torch.tensor(points_of(example.nuclei) / view.scale - box[:2]).float()
    with torch.inference_mode():
        out = model.net(torch.tensor(pixels)[None], [points])
    rows.append(
        (
            allowed_classes(example.nuclei, classes, example.labels),
            out.class_logits[0, : len(points)].argmax(dim=1),
            example.nuclei["tumour"],
            out.tumour_logits[0, : len(points)] > 0,
        )
    )

allowed, called, tumour, called_tumour = map(np.concatenate, zip(*rows, strict=True))
for index, name in enumerate(classes):
    if (certain := class_indices(allowed) == index).any():
        print(f"recall, {name}: {np.mean(called[certain] == index):.3f}")
if model.config.predicts_tumour and np.isfinite(tumour).any():
    recalls = [np.mean(called_tumour[tumour == value] == value) for value in (0, 1)]
    print(f"balanced accuracy, tumour or not: {np.mean(recalls):.3f}")
