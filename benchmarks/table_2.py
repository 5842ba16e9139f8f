"""What prompts and the grouping classifier each add, as in the PGT paper's Table 2.

python benchmarks/table_2.py data/brca-m2c data/consep-20x --steps 600

Four compact networks start from ImageNet weights and see the same crops. Scores are gated, on val.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import pathcli
from pathcli.runtime.allocator import keep_freed_memory

RECIPE = """validations = 1
steps = {{ pretune = 1, joint = 4 }}
network = {{ prompted_backbone = {}, grouping = {} }}
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="+")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--mpp", type=float, default=0.5)
parser.add_argument("--seed", type=int, default=0)
options = vars(parser.parse_args())

keep_freed_memory()
for prompts, grouping in product(("false", "true"), repeat=2):
    with tempfile.TemporaryDirectory() as folder:
        (recipe := Path(folder, "recipe.toml")).write_text(RECIPE.format(prompts, grouping))
        result = pathcli.train("pgt", out=Path(folder, "model"), recipe=recipe, **options)
    scores = (f"{k} {s['f_d']:.3f} / {s['mean_f_c']:.3f}" for k, s in result["validation"].items())
    print(f"prompts {prompts}, grouping {grouping}:", ", ".join(scores), flush=True)
