"""Undoing a slide's lamp, exposure and strength of staining."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Optical densities of haematoxylin, eosin and a residual (Ruifrok and Johnston, 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
UNMIXING = np.linalg.inv(STAINS).astype(np.float32)
BAND_PIXELS = 32_768  # which stay in the processor's cache

Method = Literal["none", "white-and-stain"]  # as a model's folder names it


class Normalisation(NamedTuple):
    white: tuple[float, float, float]  # the red, green and blue of bare glass
    stain_gains: tuple[float, float, float] = (1.0, 1.0, 1.0)  # of the three STAINS

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Each pixel by itself, so that a result cannot depend on where tiles fall."""
        out, rows = np.empty(pixels.shape, np.uint8), 1 + BAND_PIXELS // pixels.shape[1]
        added = (np.subtract(self.stain_gains, 1)[:, None] * STAINS).astype(np.float32)
        for top in range(0, len(pixels), rows):
            density = self.density(pixels[top : top + rows])
            # A negative amount is no stain, and scaling it would give ink or nuclei a false colour.
            density += (density @ UNMIXING).clip(0) @ added
            light = np.exp(np.float32(np.log(256)) - density, out=density) - 0.5
            out[top : top + rows] = light.clip(0, 255).reshape(-1, *pixels.shape[1:])
        return out

    def density(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """(N, 3) optical densities, against the glass."""
        # By whole rows: broadcasting over an axis of three is several times slower.
        white = np.tile(np.log1p(self.white, dtype=np.float32), pixels.shape[1])
        light = np.log(pixels.reshape(len(pixels), -1) + np.float32(1))
        return (white - light).clip(0).reshape(-1, 3)
