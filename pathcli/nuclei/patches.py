"""The small square of pixels around each nucleus that i-ViT sees."""

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pathcli.nets.ivit import PATCH_PX
from pathcli.nuclei.table import Points, points_of
from pathcli.slides.view import Box, View


def cut_patches(pixels: NDArray[np.uint8], centres: Points) -> NDArray[np.uint8]:
    """(N, 64, 64, 3), for centres that are at least half a patch from the edge."""
    left, top = (centres - PATCH_PX / 2).round().astype(int).T
    return sliding_window_view(pixels, (PATCH_PX, PATCH_PX, 3))[top, left, 0]


def read_patches(view: View, chosen: pd.DataFrame) -> NDArray[np.uint8]:
    """A patch on the slide's edge is filled with glass, and stays centred."""
    centres = points_of(chosen) / view.pixel_size[:2] / view.scale
    start = np.floor(centres.min(axis=0)).astype(int) - PATCH_PX // 2
    end = np.ceil(centres.max(axis=0)).astype(int) + PATCH_PX // 2
    return cut_patches(view.read(Box(*start.tolist(), *end.tolist())), centres - start)
