"""F_d for each organ of a set whose images are named ORGAN_...

python benchmarks/by_organ.py data/ocelot --mpp 0.5
"""

import argparse

import pathcli

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("--split", default="val")
parser.add_argument("--mpp", type=float)
parser.add_argument("--model")

table = pathcli.evaluate(**vars(parser.parse_args())).per_image
table["organ"] = table["image"].str.partition("_")[0]
counts = table.pivot_table(["tp", "fp", "fn"], "organ", "protocol", "sum", margins=True)
print(
    (2 * counts["tp"] / (2 * counts["tp"] + counts["fp"] + counts["fn"]))[["paper", "gated"]].round(
        3
    )
)
