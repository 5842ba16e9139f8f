"""How well `classify` types nuclei at their labelled points, with detection taken out.

python benchmarks/given_points.py data/ocelot --mpp 0.5
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

import pathcli
from pathcli.datasets.examples import load_examples
from pathcli.datasets.layouts import find_layout
from pathcli.datasets.source import Source

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--split", default="val")
parser.add_argument("--mpp", type=float)
parser.add_argument("--model")
options = parser.parse_args()

model = pathcli.load_model(options.model)
source, tables = Source(path=options.data, mpp=options.mpp), []
for example in load_examples(source, find_layout(Path(options.data)), options.split):
    table = pathcli.classify(
        example.image, example.nuclei, model=model, mpp=example.pixel_size.mpp, unchecked=True
    )
    nearest = KDTree(table[["x", "y"]]).query(table[["x", "y"]], range(2, 8))[1]
    epithelial = np.append(table["input_class"] == "epithelial", False)
    tables.append(table.assign(in_epithelium=epithelial[nearest].mean(axis=1) >= 0.5))
table = pd.concat(tables)
right = table["class"].astype(str) == table["input_class"]


def show(name, outcomes):
    if len(outcomes):
        print(f"{name}: {outcomes.mean():.3f} of {len(outcomes):,}")


for name in model.config.classes:
    show(f"recall, {name}", right[table["input_class"] == name])
among = table[table["in_epithelium"]]
inflammatory, benign = among[among["input_class"] == "inflammatory"], among[among["tumour"] == 0]
show("recall, inflammatory among epithelium", inflammatory["class"] == "inflammatory")
show("not tumour, among tumour, and not called epithelial", benign["class"] != "epithelial")
if table["tumour"].notna().any():
    agreed = (table["tumour_probability"] >= 0.5) == table["tumour"]
    print(f"balanced accuracy, tumour or not: {agreed.groupby(table['tumour']).mean().mean():.3f}")
