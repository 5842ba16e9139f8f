"""The masks of labelled nuclei, which follow their images into crops."""

import hashlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pathcli.datasets.augment import Crop
from pathcli.datasets.crops import Crops
from pathcli.datasets.examples import Example, read_instances


class Masks:
    def __init__(self, crops: Crops, examples: Mapping[int, Example]) -> None:
        """`examples` are those with outlines, by their number in `crops`."""
        self._crops = crops
        self._masks = {n: Image.fromarray(read_instances(own)) for n, own in examples.items()}

    def __contains__(self, index: int) -> bool:
        return index in self._masks

    def under(self, index: int, crop: Crop, zoom: int) -> NDArray[np.int32]:
        """An example's instances where a crop lies, `zoom` times as fine as the crop."""
        mask, image = self._masks[index], self._crops.examples[index].image
        to_mask = crop.to_image * np.divide(mask.size, image.size)[:, None]
        affine, size = (to_mask / (zoom, zoom, 1)).ravel().tolist(), (zoom * len(crop.pixels),) * 2
        moved = np.asarray(mask.transform(size, Image.Transform.AFFINE, affine))
        return moved * ~crop.hidden.repeat(zoom, 0).repeat(zoom, 1)

    def fingerprint(self) -> str:
        """Of the crops' images and labels too."""
        digest = hashlib.sha256(self._crops.fingerprint().encode())
        for mask in self._masks.values():
            digest.update(mask.tobytes())
        return digest.hexdigest()
