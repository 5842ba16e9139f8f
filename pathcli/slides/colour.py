"""From the ways that files store pixels to 8-bit RGB."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pathcli.slides.slide import GLASS

TO_CHROMA = np.array([[-0.169, 0.5], [-0.331, -0.419], [0.5, -0.081]])  # from RGB to Cb and Cr
# How much gaudier samples are as YCbCr than as RGB: under 1.4 if they are YCbCr, else over 2.9.
LIMIT_IF_TAGGED, LIMIT_IF_NOT = 2.8, 1.5


def on_glass(image: Image.Image) -> Image.Image:
    """Transparent pixels were never scanned."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    glass = Image.new("RGB", image.size, GLASS)
    glass.paste(image, mask=image)
    return glass


def is_ycbcr(samples: NDArray[np.uint8], tagged: bool) -> bool:
    """Converters get the tag wrong both ways. Read rightly, (N, 3) samples are less gaudy."""

    def gaudiness(chroma: NDArray[np.floating]) -> float:
        """The tint counts for little, since it is all that tells for bare glass alone."""
        return float((chroma.var(axis=0) + chroma.mean(axis=0) ** 2 / 32).sum())

    limit = LIMIT_IF_TAGGED if tagged else LIMIT_IF_NOT
    return gaudiness(samples[:, 1:] - 128.0) < limit * gaudiness(samples @ TO_CHROMA)


def white_level(pixels: NDArray[np.number]) -> int | None:
    """Cameras put 10 to 14 bits into 16, and converters 8; a bright field nearly fills them.

    Black or white fill and a few hot pixels do not count. Fill alone tells nothing.
    """
    samples: Any = pixels[..., :3].reshape(-1)[:: 1 + 3 * (pixels.size // 3_000_000)]
    fill = np.iinfo(samples.dtype).max if samples.dtype.kind in "iu" else np.inf
    if not len(samples := samples[(samples > 0) & (samples < fill)]):
        return None
    bright = np.percentile(samples, 99)
    whites = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
    return next((white for white in whites if bright < 1.1 * white), 2**32 - 1)


def to_8_bits(pixels: NDArray[np.number], white: int) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8:
        return pixels.view(np.uint8)
    # Dropping the low bits undoes both ways of widening a byte: a shift, and a repeat.
    scaled = pixels * 255 + 0.5 if white == 1 else pixels * np.float32(256 / (white + 1))
    return np.nan_to_num(scaled, nan=255).clip(0, 255).astype(np.uint8)
