"""One interface to whole slides and plain images. `opening.py` chooses the reader.

There are two coordinate planes. Both are continuous: a pixel's centre is at .5.

- Slide pixels: full resolution, from the top left of the image as QuPath shows it, which is
  OpenSlide's level 0 less its bounds offset. Every result and label is in these.
- View pixels: the same picture resampled to another pixel size (see `view.py`).
"""

import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from PIL import Image

from pathcli.errors import InputError, first_line

GLASS = (255, 255, 255)
MAX_SLIDE_PIXELS = 250_000_000_000  # 500,000 px square; a large-format slide at 40x has 60 G
MAX_HELD_PIXELS = 1_000_000_000  # of a plain image or a TIFF strip, which is decoded whole
# How OpenSlide and tifffile say that they lack a decoder for a sound file.
UNSUPPORTED = (
    r"(compression|Compression \d+|Pixel type \w+|<COMPRESSION.*>|subsampling) (is )?not supported"
    r"|Unsupported (TIFF compression|transfer syntax|photometric)|subblock (channel|dimension)"
)

Pair = tuple[int, int]


class Slide(ABC):
    size: Pair
    offset: Pair = (0, 0)
    downsamples: tuple[float, ...] = (1.0,)
    stated_mpp: tuple[float, float] | None = None  # what the file claims, believable or not
    from_scanner = False  # whether a scanner wrote that, and not a converter or an editor
    orientation = 1  # its EXIF or TIFF tag, which is ignored, as in QuPath; 1 turns nothing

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

    def check_upright(self, labels: object) -> None:
        """Nothing tells whether labels belong to the stored picture or to the turned one."""
        if self.orientation in range(2, 9):
            raise InputError(
                f"{self.path} has an orientation tag, which some viewers obey and QuPath ignores, "
                f"so {labels} may not fit it; save it without the tag, the way up it was labelled"
            )

    def _check_size(self, size: Pair, limit: int = MAX_SLIDE_PIXELS, cure: str = "crop it") -> None:
        if not 0 < size[0] * size[1] <= limit or min(size) < 1:
            raise InputError(
                f"{self.path} has {size[0]:,} × {size[1]:,} pixels in one piece, and the limit is "
                f"{limit:,}; {cure}"
            )

    def _damaged(self, corner: Pair, error: Exception) -> InputError:
        return unreadable(self.path, error, f"is damaged near x={corner[0]}, y={corner[1]}")

    def _no_pixels(self) -> InputError:
        return InputError(f"{self.path} holds no pixels, only unscanned areas; export it again")

    def _not_colour(self, what: str = "is greyscale or fluorescence") -> InputError:
        return InputError(f"{self.path} {what}; pathcli needs H&E in colour")


def unreadable(path: Path, error: Exception, what: str = "cannot be read") -> InputError:
    if re.search(UNSUPPORTED, cause := first_line(error)):
        return InputError(
            f"{path} is stored in a way that pathcli does not read ({cause}); save it as OME-TIFF"
        )
    return InputError(f"{path} {what} ({cause}); copy or export it again")
