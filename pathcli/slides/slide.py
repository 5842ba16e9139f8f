"""One interface to whole slides and plain images. `opening.py` chooses the reader.

There are two coordinate planes. Both are continuous: a pixel's centre is at .5.

- Slide pixels: full resolution, from the top left of the image as QuPath shows it, which is
  OpenSlide's level 0 less its bounds offset. Every result and label is in these.
- View pixels: the same picture resampled to another pixel size (see `view.py`).
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from PIL import Image

from pathcli.errors import InputError, first_line

GLASS = (255, 255, 255)
MAX_SLIDE_PIXELS = 250_000_000_000  # 500,000 px square; a large-format slide at 40x has 60 G
MAX_HELD_PIXELS = 1_000_000_000  # of a plain image or a TIFF strip, which is decoded whole

Pair = tuple[int, int]


class Slide(ABC):
    size: Pair
    offset: Pair = (0, 0)
    downsamples: tuple[float, ...] = (1.0,)
    stated_mpp: tuple[float, float] | None = None  # what the file claims, believable or not

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def read(self, corner: Pair, level: int, size: Pair) -> Image.Image:
        """RGB pixels of a level, from a corner in slide pixels. Threads may call this at once."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_size(self, size: Pair, limit: int = MAX_SLIDE_PIXELS, cure: str = "crop it") -> None:
        if not 0 < size[0] * size[1] <= limit or min(size) < 1:
            raise InputError(
                f"{self.path} has {size[0]:,} × {size[1]:,} pixels in one piece, and the limit is "
                f"{limit:,}; {cure}"
            )

    def _damaged(self, corner: Pair, error: Exception) -> InputError:
        return InputError(
            f"{self.path} is damaged near x={corner[0]}, y={corner[1]} ({first_line(error)}); "
            "copy or export it again"
        )

    def _not_colour(self, what: str = "is greyscale or fluorescence") -> InputError:
        return InputError(f"{self.path} {what}; pathcli needs H&E in colour")
