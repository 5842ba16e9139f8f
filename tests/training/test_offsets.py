from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

from pathcli.datasets.examples import Example
from pathcli.nuclei.table import TUMOUR, make_table
from pathcli.slides.pixel_size import PixelSize
from pathcli.training.offsets import fit_class_offsets, fit_tumour_offset

CLASSES = ["a", "b"]


def biased(count):
    """A set whose predictions lean towards the second class, and to tumour, by a logit of 1.5."""
    rng = np.random.default_rng(0)
    points, truth = 20.0 * np.column_stack(np.divmod(np.arange(count), 64)), np.arange(count) % 2
    logits = 2 * (2 * truth - 1) + rng.normal(0, 2, count) + 1.5
    labels = pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "tumour": truth})
    labels["class"] = np.take(CLASSES, truth)
    chances = softmax(np.column_stack([0 * logits, logits]), axis=1)
    found = make_table(points, np.ones(count), chances, CLASSES, {TUMOUR: expit(logits)})
    return [[(Example(Path(), (1280, 1280), PixelSize(0.5, 0.5, "flag"), Path(), labels), found)]]


def test_offsets_undo_a_bias():
    offsets = fit_class_offsets(biased(4000), CLASSES)
    assert offsets.get("b", 0) - offsets.get("a", 0) == pytest.approx(-1.5, abs=0.5)
    assert fit_tumour_offset(biased(4000)) == pytest.approx(-1.5, abs=0.5)


def test_a_few_nuclei_move_nothing():
    assert fit_class_offsets(biased(10), CLASSES) == {} and fit_tumour_offset(biased(10)) == 0
