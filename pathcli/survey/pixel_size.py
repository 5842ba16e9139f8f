"""Reading the pixel size from the picture, where nothing records it."""

from functools import cache

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from pathcli.errors import InputError
from pathcli.inference.loading import SHIPPED
from pathcli.nets.pixel_size import CROP_PX, PixelSizeNet
from pathcli.slides.pixel_size import PixelSize
from pathcli.slides.slide import Slide
from pathcli.slides.view import Box, View
from pathcli.survey.tissue import stained

# The readings, in µm/px, that pass for 40x and for 20x.
SNAPS = {0.25: (0.16, 0.32), 0.5: (0.385, 0.66)}
ERROR = 1.1  # the least doubt about a snapped size, as a factor; a farther reading widens it
MOST_CROPS = 96
OVERVIEW_PX = 1024
# Pictures with nuclei stay well within these; overviews and bare tissue do not.
LEAST_WEIGHT, MOST_SPREAD_OCTAVES = 3.0, 0.35


def estimate_pixel_size(slide: Slide) -> PixelSize:
    reading = read_scale(slide)
    for mpp, (finest, coarsest) in SNAPS.items():
        if reading and finest <= reading <= coarsest:
            doubt = min(reading / mpp, 1 / ERROR), max(reading / mpp, ERROR)
            return PixelSize(mpp, mpp, "estimate", doubt)
    if reading is None:
        seen = "it shows too few clear nuclei to estimate one, or is coarser than 20x"
    elif reading > SNAPS[0.5][1]:
        seen = f"it looks like about {reading:.1f} µm/px, coarser than 20x"
    else:
        seen = f"it looks like about {reading:.2f} µm/px, not clearly 40x or 20x"
    raise InputError(
        f"{slide.path} records no pixel size, and {seen}; "
        "if you know it, give it with --mpp (40x is about 0.25, 20x about 0.5)"
    )


@torch.inference_mode()
def read_scale(slide: Slide) -> float | None:
    """µm/px, from crops of tissue at full and at half resolution; None if they do not agree."""
    native = View(slide, PixelSize(1, 1, "estimate"), 1)  # lengths are in pixels here
    overview = native.at(max(8, max(slide.size) / OVERVIEW_PX))
    tissue = np.argwhere(stained(overview.whole()))[:, ::-1].astype(float) * overview.scale
    if min(slide.size) < CROP_PX or not len(tissue):
        return None
    shrinks = [shrink for shrink in (1, 2) if min(slide.size) >= shrink * CROP_PX]
    crops = [torch.from_numpy(_crops(native.at(shrink), tissue)) for shrink in shrinks]
    octaves, weights = _network()(torch.cat(crops))
    octaves -= torch.tensor(np.log2(shrinks).repeat([len(own) for own in crops]))
    shares = weights**2 / (weights**2).sum()
    mean = shares @ octaves
    if shares @ weights < LEAST_WEIGHT or shares @ (octaves - mean).abs() > MOST_SPREAD_OCTAVES:
        return None
    return float(2**mean)


def _crops(view: View, tissue: NDArray[np.float64]) -> NDArray[np.uint8]:
    """From a grid with half overlap, spread over the tissue."""
    step, last = CROP_PX // 2, np.subtract(view.size, CROP_PX)
    corners = ((tissue / view.scale / step - 1).round() * step).clip(0, last).astype(int)
    corners = np.random.default_rng(0).permutation(np.unique(corners, axis=0))[:MOST_CROPS]
    return np.stack([view.read(Box(x, y, x + CROP_PX, y + CROP_PX)) for x, y in corners.tolist()])


@cache
def _network() -> PixelSizeNet:
    net = PixelSizeNet()
    net.load_state_dict(safetensors.torch.load_file(SHIPPED / "pixel-size.safetensors"))
    return net.eval()
