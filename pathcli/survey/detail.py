"""A closer look at each cell of the overview: its focus, its colours and how full it is."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from pathcli.runtime.journal import Arrays, Steps
from pathcli.runtime.threads import map_ahead, usable_cores
from pathcli.slides.view import QUIET_BLOCKS, Box, View
from pathcli.survey.morphology import Mask, dilated

DETAIL_MPP = 1.0  # shows the blur that matters, and a 40x slide has such a level
LEEWAY = 1.15  # a level this near is used as it is, since resampling would blur it
BLOCK_CELLS = 64
SAMPLES = 4  # of colour, along each side of a cell
FULL = SAMPLES**2
# Blur takes more from fine detail than from that twice as coarse, whatever the tissue. These are
# the least ratios of their energies, at 1, 2 and 4 µm. A model loses a tenth of its F_d there: at a
# blur of about 1.5 µm, or of 0.9 µm if it is from before normalisation and training on blur.
LEAST_SHARPNESS, OLD_LEAST_SHARPNESS = (0.11, 0.27, 0.22), (0.17, 0.27, 0.22)
BLACK_FILL = 16  # what is darker was never scanned, and counts as glass
LEAST_RED_ENERGY = 0.25  # against that of green
LEAST_ENERGY = 3.0  # in squared grey levels; a plainer place says nothing of its focus
# Degrees of redness: the most red and least blue density, against green. The last has no gaps.
WARM, REDDISH, SCARLET, SOLID_RED = 1, 2, 3, 4
REDS = ((0.48, 0.6), (0.33, 0.66), (0.24, 0.7))


class Detail(NamedTuple):
    """A value for each cell of the overview."""

    focus: NDArray[np.int8]  # 1 sharp, -1 blurred, 0 too plain to tell
    marked: Mask  # it holds something, however faint
    veiled: Mask  # even its brightest spots are blue, green, black or deep red
    inky: Mask  # as a whole it is blue, green or black, as neither stain is
    sombre: Mask  # as a whole it is dark and cold, as ink and crowded nuclei are
    redness: NDArray[np.uint8]
    cover: NDArray[np.uint8]  # how many of its samples are not glass
    brown: NDArray[np.uint8]
    pink: NDArray[np.uint8]


def inspect(
    overview: View, wanted: Mask, within: Any, white: Sequence[float], limits: Sequence[float]
) -> Detail:
    """Only blocks that have `wanted` cells, and meet the shapely geometry `within`, are read."""
    blocks = [
        box
        for box in overview.grid(BLOCK_CELLS)
        if wanted[box.rows_and_columns].any()
        and within.intersects(shapely.box(*box * np.tile(overview.scale, 2)))
    ]
    kinds = (np.int8, bool, bool, bool, bool, np.uint8, np.uint8, np.uint8, np.uint8)
    maps: list[Any] = [np.zeros(wanted.shape, kind) for kind in kinds]

    def describe(box: Box) -> Arrays:
        return _describe(_read(overview, box), box.size, white, limits)._asdict()

    def work(rest: Sequence[Box]) -> Steps:
        return map_ahead(describe, rest, min(usable_cores(), 16))

    task = f"{overview.slide.path.name}, quality" if len(blocks) > QUIET_BLOCKS else ""
    with closing(overview.journal.steps(task, blocks, work)) as steps:
        for box, block in zip(blocks, steps, strict=True):
            for name, whole in zip(Detail._fields, maps, strict=True):
                whole[box.rows_and_columns] = block[name]
    return Detail(*maps)


def _read(overview: View, box: Box) -> Image.Image:
    slide, mpp = overview.slide, overview.pixel_size.mpp
    level = max(sum(mpp * d < DETAIL_MPP * LEEWAY for d in slide.downsamples) - 1, 0)
    downsample = slide.downsamples[level]
    start, end = (np.reshape(box, (2, 2)) * overview.scale / downsample).astype(int)
    (x, y), (width, height) = (start * downsample).round().astype(int), (end - start).clip(1)
    image = slide.read((int(x), int(y)), level, (int(width), int(height)))
    shrink = round(DETAIL_MPP / (mpp * downsample))
    if 1 / LEEWAY < shrink * mpp * downsample / DETAIL_MPP < LEEWAY:
        return image.reduce(shrink)
    size = [round(side * overview.mpp / DETAIL_MPP) for side in box.size]
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)


def _describe(
    image: Image.Image, cells: tuple[int, int], white: Sequence[float], limits: Sequence[float]
) -> Detail:
    samples = np.asarray(image.resize(np.multiply(cells, SAMPLES).tolist(), Image.Resampling.BOX))
    tables = np.log(np.add(white, 1)[:, None] / np.arange(1, 257)).astype(np.float32)
    lit = (samples[..., 0] | samples[..., 1] | samples[..., 2]) >= BLACK_FILL
    densities = [table.take(samples[..., n]) * lit for n, table in enumerate(tables)]

    # Light gets between the cells of any tissue, so what tints the brightest spots lies over it.
    red, green, blue = (-dilated(-_by_cell(np.minimum, own), 1) for own in densities)
    cool = (red > 0.95 * green) | ((red > 0.75 * green) & (blue < 0.4 * red))
    opaque = green > 1.1
    scarlet = opaque & (red < 0.45 * green) & (blue > 0.7 * green)
    veiled, veil = (cool & (red > 0.25)) | (red > 1.05) | scarlet, green

    red, green, blue = (_by_cell(np.add, own) / FULL for own in densities)
    inky = ((red > 0.25) & (red > 1.25 * green)) | ((red > 1.2) & (red > 0.88 * green))
    sombre = (red > 0.6) & (red > 0.9 * green)
    hues = [(red < most * green) & (blue > least * green) & (green > 0.15) for most, least in REDS]
    redness: Any = np.sum([*hues, hues[-1] & opaque], axis=0, dtype=np.uint8)

    red, green, blue = densities
    brown = (red + green + blue > 0.5) & (blue > 1.1 * green) & (blue > 1.3 * red)
    pink = (green > 0.05) & (green > 1.4 * red) & (green > 1.15 * blue)
    darkest = _by_cell(np.maximum, green)
    marked = (darkest > 0.08) | (darkest - _by_cell(np.minimum, green) > 0.025)
    counts = (_by_cell(np.add, own.view(np.uint8)) for own in (green > 0.05, brown, pink))
    light = (np.exp(-veil) * (white[1] / 255)).clip(0.25)
    focus = _focus(image, cells, limits, LEAST_ENERGY * light**2)
    return Detail(focus, marked, veiled, inky, sombre, redness, *counts)


def _by_cell(combine: np.ufunc, samples: NDArray[Any]) -> NDArray[Any]:
    for _ in "yx":
        samples = combine.reduce(samples.reshape(-1, SAMPLES, samples.shape[1]), 1, samples.dtype).T
    return samples


def _focus(
    image: Image.Image, cells: tuple[int, int], limits: Sequence[float], least: NDArray[Any]
) -> NDArray[np.int8]:
    """From a Laplacian pyramid of the green channel."""
    green, red = (image.getchannel(name) for name in "GR")
    energies = [_energy(green, 2**level, cells) for level in range(len(limits) + 1)]
    steps = zip(limits, energies, energies[1:], strict=False)
    soft = [(fine < ratio * coarse) & (coarse > least) for ratio, fine, coarse in steps]
    # Collagen may be soft by nature, and it varies in eosin alone, which lets red through.
    has_nuclei = _energy(red, 4, cells) > LEAST_RED_ENERGY * energies[2]
    return np.where(np.any(soft, axis=0), -1 * has_nuclei, energies[1] > least).astype(np.int8)


def _energy(channel: Image.Image, shrink: int, cells: tuple[int, int]) -> NDArray[np.float32]:
    """Of the finest detail that is left after shrinking, pooled over three cells."""
    pixels = np.asarray(channel.convert("F").reduce(shrink))
    around = np.pad(pixels, 1, "edge")
    around = around[:-2] + 2 * around[1:-1] + around[2:]
    band = pixels - (around[:, :-2] + 2 * around[:, 1:-1] + around[:, 2:]) / 16
    band[[0, -1]] = band[:, [0, -1]] = 0  # a slope would pass for detail at the block's edge
    pooled = Image.fromarray(band**2).resize(cells, Image.Resampling.BOX)
    return ndimage.uniform_filter(np.asarray(pooled), 3)
