"""The label files of published data sets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

BRCA_SUFFIX = "_gt_class_coords.txt"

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
LIZARD_TYPES = ("neutrophil", "epithelial", "lymphocyte", "plasma", "eosinophil", "connective")


def read_brca(path: Path) -> pd.DataFrame:
    """Rows of `y x class`, in whole pixel indices."""
    rows = [
        line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()
    ]
    y, x, types = np.array(rows, float).reshape(len(rows), 3).T
    return pd.DataFrame({"x": x + 0.5, "y": y + 0.5, "class": _named(types, BRCA_TYPES)})


def read_mat(path: Path, type_names: Sequence[str]) -> pd.DataFrame:
    """The centroids of `inst_map`, typed by Lizard's `class` or HoVer-Net's `type_map`."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        mat = loadmat(path)
    except (MatReadError, NotImplementedError, IndexError) as error:
        raise ValueError("this is not a MATLAB file of version 7 or earlier") from error
    rows, columns = np.nonzero(mat["inst_map"])
    ids, owner, areas = np.unique(
        mat["inst_map"][rows, columns], return_inverse=True, return_counts=True
    )
    table = pd.DataFrame(
        {
            "x": np.bincount(owner, columns) / areas + 0.5,
            "y": np.bincount(owner, rows) / areas + 0.5,
        }
    )
    if "class" in mat:
        types = pd.Series(mat["class"].ravel(), mat["id"].ravel()).reindex(ids, fill_value=0)
        table["class"] = _named(types.to_numpy(), type_names or LIZARD_TYPES)
    elif "type_map" in mat and len(ids):
        pixel_types = mat["type_map"][rows, columns].astype(int)
        votes = np.zeros((len(ids), pixel_types.max() + 1), int)
        np.add.at(votes, (owner, pixel_types), pixel_types > 0)
        # Only the official CoNSeP archive, with its seven types, has `inst_type`.
        usual = CONSEP_TYPES if "inst_type" in mat else CONSEP_MERGED_TYPES
        table["class"] = _named(votes.argmax(axis=1), type_names or usual)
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
