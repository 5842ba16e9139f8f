"""Random crops that look like other slides, stains and scanners."""

import io
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from pathcli.nuclei.table import Points
from pathcli.slides.normalisation import STAINS, Normalisation
from pathcli.slides.slide import GLASS

Random = np.random.Generator

OVERHANG_PX = 16  # crops cross the image's edge, as tiles do
BLUR_PX = 1.1  # the greatest sigma, unless a recipe says otherwise
FILLS = [(243, 243, 243), (230, 228, 232), (0, 0, 0)]
INKS = [(35, 35, 40), (30, 60, 160), (30, 120, 80), (20, 30, 110), (70, 160, 150), (50, 55, 200)]


class Crop(NamedTuple):
    pixels: NDArray[np.uint8]
    sharp: NDArray[np.uint8]  # before they were blurred or compressed
    points: Points  # every point's place in the crop
    visible: NDArray[np.bool_]
    to_image: NDArray[np.float64]  # (2, 3) from the crop's pixels to the image's
    hidden: NDArray[np.bool_]  # pixels that were painted over


def random_crop(
    image: Image.Image, points: Points, side: int, rng: Random, blur_px: float = BLUR_PX
) -> Crop:
    crop, to_image, beyond_edge = _place(image, side, rng)
    points = (points - to_image[:, 2]) @ np.linalg.inv(to_image[:, :2]).T
    if rng.random() < 0.05:  # past what normalising restores: nuclei show by their texture
        faded = Normalisation(GLASS, (rng.uniform(0, 0.4), 1, 1))
        crop = Image.fromarray(faded(np.asarray(crop)))
    if rng.random() < 0.85:
        crop = Image.fromarray(restain(np.asarray(crop), rng))
    hidden = _cover(crop, rng) if rng.random() < 0.08 else np.zeros((side, side), bool)
    columns, rows = points.clip(0, side - 1).astype(int).T
    visible = (points.min(axis=1) >= 0) & (points.max(axis=1) < side) & ~hidden[rows, columns]
    pixels, sharp = np.array(degrade(crop, rng, blur_px)), np.array(crop)
    pixels[beyond_edge] = sharp[beyond_edge] = GLASS
    return Crop(pixels, sharp, points, visible, to_image, hidden)


def degrade(crop: Image.Image, rng: Random, blur_px: float = BLUR_PX) -> Image.Image:
    """Now and then, poor focus or harsh compression."""
    if rng.random() < min(0.2 * blur_px / BLUR_PX, 0.4):
        crop = crop.filter(ImageFilter.GaussianBlur(blur_px * rng.triangular(0.1, 0.5, 1)))
    if rng.random() < 0.2:
        jpeg = io.BytesIO()
        crop.save(jpeg, "JPEG", quality=int(rng.integers(40, 90)))
        crop = Image.open(jpeg)
    return crop


def _place(
    image: Image.Image, side: int, rng: Random
) -> tuple[Image.Image, NDArray[np.float64], NDArray[np.bool_]]:
    """Flip and turn; half of the crops keep their pixels exact, the rest are resampled."""
    angle, scale = int(rng.integers(4)) * math.pi / 2, np.ones(2)
    if rng.random() < 0.5:
        angle = rng.uniform(0, 2 * math.pi)
        scale = np.exp(rng.uniform(-0.18, 0.18) + rng.uniform(-0.05, 0.05, 2))
    cos, sin = math.cos(angle), math.sin(angle)
    to_image = (np.array([[cos, -sin], [sin, cos]]) * scale * (rng.choice([-1, 1]), 1)).round(12)

    # Drawing from a wider range and clipping gives the edges as many crops as the middle.
    size = np.array(image.size)
    inset = np.minimum(side / 2 - OVERHANG_PX, size / 2)
    centre = rng.uniform(inset / 2, size - inset / 2).clip(inset, size - inset).round()
    origin = centre - to_image @ (side / 2, side / 2)
    affine = np.column_stack([to_image, origin]).ravel().tolist()
    crop = image.transform(
        (side, side), Image.Transform.AFFINE, affine, Image.Resampling.BICUBIC, fillcolor=GLASS
    )
    steps = np.arange(side) + 0.5
    x, y = (
        across * steps + down * steps[:, None] + start
        for across, down, start in np.reshape(affine, (2, 3))
    )
    beyond_edge = (x < 0) | (x >= image.width) | (y < 0) | (y >= image.height)
    return crop, np.reshape(affine, (2, 3)), beyond_edge


def restain(pixels: NDArray[np.uint8], rng: Random, strength: float = 1) -> NDArray[np.uint8]:
    """Change each stain's amount and hue, the contrast, and the lamp."""

    def jitter(most: float, shape: tuple[int, ...] = ()) -> NDArray[np.float64]:
        return strength * rng.uniform(-most, most, shape)

    amounts = np.exp(jitter(0.25) + jitter(0.25, (3, 1)))
    mixing = np.linalg.inv(STAINS) @ (amounts * (STAINS + rng.normal(0, 0.04 * strength, (3, 3))))
    density = -np.log((pixels.astype(np.float32) + 1) / 256) @ mixing.astype(np.float32)
    density = density.clip(1e-4) ** np.float32(math.exp(jitter(0.15)))
    density += (jitter(0.05) + jitter(0.02, (3,))).astype(np.float32)
    return (256 * np.exp(-density) - 0.5).clip(0, 255).astype(np.uint8)


def _cover(crop: Image.Image, rng: Random) -> NDArray[np.bool_]:
    """Paint a stroke of glass, black fill or ink over the crop; gives the pixels that it hides."""
    side = crop.width
    mask = Image.new("L", crop.size)
    through, angle = rng.uniform(0, side, 2), rng.uniform(0, math.pi)
    along = 2 * side * np.array([math.cos(angle), math.sin(angle)])
    ends = [*(through - along), *(through + along)]
    ImageDraw.Draw(mask).line(ends, 255, int(rng.integers(side // 8, side)))
    crop.paste(_not_tissue(side, rng), mask=mask)
    return np.asarray(mask) > 0


def _not_tissue(side: int, rng: Random) -> Image.Image:
    """Glass or fill, and on it ink of any cover: from specks like dust to a solid stroke."""
    cells = int(rng.integers(side // 24, side // 3))
    noise = Image.fromarray(rng.normal(size=(cells, cells)).astype(np.float32))
    mottle = np.asarray(noise.resize((side, side), Image.Resampling.BICUBIC))[..., None]
    cover = (mottle * rng.uniform(0.1, 1) + rng.uniform(-2, 1.5)).clip(0, 1)
    under, ink = (rng.choice(colours) + rng.normal(0, 6, 3) for colours in (FILLS, INKS))
    if rng.random() < 0.3:  # sharp, grey grains
        cover, ink = (5 * mottle - rng.uniform(6, 10)).clip(0, 1), np.full(3, rng.uniform(10, 170))
    paint = under + cover * (ink - under) + rng.normal(0, rng.uniform(0, 4), mottle.shape)
    return Image.fromarray(paint.clip(0, 255).astype(np.uint8))
