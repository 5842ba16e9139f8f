"""The label files of published data sets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pathcli.formats.matfile import read_arrays
from pathcli.nuclei.outlines import centroids

BRCA_SUFFIX = "_gt_class_coords.txt"
MOST_TYPES = 255

# What the numbers 1, 2, ... stand for.
BRCA_TYPES = ("inflammatory", "epithelial", "stromal")
CONSEP_TYPES = (
    "stromal",
    "inflammatory",
    "epithelial",
    "epithelial",
    "stromal",
    "stromal",
    "stromal",
)
CONSEP_MERGED_TYPES = ("other", "inflammatory", "epithelial", "spindle")
RCC_GRADES = ("grade 1", "grade 2", "grade 3", "endothelial")
LIZARD_TYPES = ("neutrophil", "epithelial", "lymphocyte", "plasma", "eosinophil", "connective")


def read_brca(path: Path) -> pd.DataFrame:
    """Rows of `y x class`, in whole pixel indices."""
    rows = [
        line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()
    ]
    y, x, types = np.array(rows, float).reshape(len(rows), 3).T
    return pd.DataFrame({"x": x + 0.5, "y": y + 0.5, "class": _named(types, BRCA_TYPES)})


def load_mat(path: Path) -> dict[str, Any]:
    """A file's arrays, with the masks under HoVer-Net's names and the usual `type_names`."""
    mat = read_arrays(path)
    # The RCC grading archive, and the nuclei that come with the pRCC archive.
    for instances, types in (("instance_map", "class_map"), ("Instance", "Type")):
        if instances in mat and "inst_map" not in mat:
            return {"inst_map": mat[instances], "type_map": mat[types], "type_names": RCC_GRADES}
    # Only the official CoNSeP archive, with its seven types, has `inst_type`.
    return mat | {"type_names": CONSEP_TYPES if "inst_type" in mat else CONSEP_MERGED_TYPES}


def read_mat(path: Path, type_names: Sequence[str]) -> pd.DataFrame:
    """The centroids of a mask's nuclei, typed by Lizard's `class` or by the pixels' vote."""
    mat = load_mat(path)
    rows, columns = np.nonzero(mat["inst_map"])
    ids, owner = np.unique(mat["inst_map"][rows, columns], return_inverse=True)
    table = pd.DataFrame(centroids(mat["inst_map"])[0], columns=["x", "y"]).assign(id=ids)
    if "class" in mat:
        types = pd.Series(mat["class"].ravel(), mat["id"].ravel()).reindex(ids, fill_value=0)
        table["class"] = _named(types.to_numpy(), type_names or LIZARD_TYPES)
    elif "type_map" in mat and len(ids):
        pixel_types = mat["type_map"][rows, columns].astype(int)
        if pixel_types.min() < 0 or pixel_types.max() > MOST_TYPES:
            raise ValueError(f"its type_map holds numbers outside 0 to {MOST_TYPES}")
        votes = np.zeros((len(ids), pixel_types.max() + 1), int)
        np.add.at(votes, (owner, pixel_types), pixel_types > 0)
        table["class"] = _named(votes.argmax(axis=1), type_names or mat["type_names"])
    elif "inst_type" in mat:  # HoVer-Net's output, whose numbers depend on the model that wrote it
        types = pd.Series(mat["inst_type"].ravel(), mat.get("inst_uid", ids).ravel())
        table["class"] = _named(types.reindex(ids, fill_value=0).to_numpy(), type_names)
    return table


def _named(types: NDArray[np.number], names: Sequence[str]) -> list[str]:
    """0 is an unknown type."""
    if len(strange := np.setdiff1d(types, np.arange(len(names) + 1))):
        raise ValueError(
            f"type {strange[0]:g} has no name; name a .mat file's types with --type-names"
        )
    return [("", *names)[int(number)] for number in types]
