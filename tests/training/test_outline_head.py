from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from drawing import draw_masks, write_set
from scipy.io import savemat

import pathcli
from pathcli.nets.pgt.outline import MASK_ZOOM, RAYS, outline_loss

STORED = Path(__file__).parents[1] / "stored" / "model-format-2"


def test_the_loss_is_least_at_the_true_rays_and_ignores_what_the_crop_cuts_off():
    y, x = (torch.from_numpy(np.mgrid[:96, :96]) + 0.5) / MASK_ZOOM
    for centre in (24.0, 3.0):
        mask, point = 5 * (torch.hypot(x - centre, y - 24) < 8), torch.tensor([[centre, 24.0]])
        short, right, long = (
            outline_loss(torch.full((1, RAYS), length), point, torch.tensor([5]), mask, 24)
            for length in (4.0, 8.0, 16.0)
        )
        assert right < 0.03 and [short, long] == pytest.approx([np.log(2)] * 2, abs=0.03)


def test_masks_give_a_head_to_a_model_that_had_none(slide):
    data = write_set(Path("data"), {"": 3})
    for labels in list(data.glob("labels/*.csv")):
        savemat(
            labels.with_suffix(".mat"), {"inst_map": draw_masks(pd.read_csv(labels), (96, 96))[0]}
        )
        labels.unlink()
    Path("quick.toml").write_text("crop_px = 96\nbatch_size = 2\nvalidations = 1")
    result = pathcli.train(
        "pgt", data, out="m", recipe="quick.toml", init=STORED, mpp=0.5, steps=60
    )
    found = pathcli.detect(slide, model="m", outlines=True)
    assert result["validation"]["data"]["pq"] > 0.75
    assert "outliner" not in found.attrs and found.attrs["normalisation"] is None


def test_points_keep_the_parents_head(model):
    data = write_set(Path("data"), {"": 2})
    pathcli.train("pgt", data, out="m", init="pgt-compact", mpp=0.5, steps=2)
    tuned = pathcli.load_model("m", "cpu")
    torch.testing.assert_close(tuned.net.outliner.state_dict(), model.net.outliner.state_dict())
    assert tuned.config.normalisation == model.config.normalisation == "white-and-stain"
