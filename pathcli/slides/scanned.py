"""Scanners' own formats, through OpenSlide."""

import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import openslide
from PIL import Image

from pathcli.runtime.files import stamp
from pathcli.slides.colour import on_glass
from pathcli.slides.slide import Pair, Slide

TRIAL = """import openslide, sys
slide = openslide.OpenSlide(sys.argv[1])
for level in range(slide.level_count):
    slide.read_region([side // 2 for side in slide.dimensions], level, (1, 1))
"""


def open_safely(file: Path) -> openslide.OpenSlide:
    """Some damaged headers crash OpenSlide, and would take a whole batch with them."""
    if _crashes(file.absolute(), stamp(file)):
        raise openslide.OpenSlideError("its header is damaged")
    return openslide.OpenSlide(file)


@lru_cache(maxsize=4096)
def _crashes(file: Path, version: str) -> bool:
    trial = subprocess.run([sys.executable, "-P", "-c", TRIAL, file], capture_output=True)
    return trial.returncode not in (0, 1)  # 1 is an exception, which opening it here will repeat


class ScannedSlide(Slide):
    from_scanner = True

    def __init__(self, path: Path, file: Path) -> None:
        """`file` is `path`, or one of its files if that is a DICOM folder."""
        super().__init__(path)
        self._name, self._file = file, open_safely(file)
        properties = self._file.properties
        whole = zip(("x", "y", "width", "height"), (0, 0, *self._file.dimensions), strict=True)
        x, y, width, height = (int(properties.get(f"openslide.bounds-{k}", v)) for k, v in whole)
        self.offset, self.size = (x, y), (width, height)
        self._check_size(self.size)
        self.downsamples = self._file.level_downsamples
        if across := properties.get("openslide.mpp-x"):
            self.stated_mpp = (float(across), float(properties.get("openslide.mpp-y", across)))

    def read(self, corner: Pair, level: int, size: Pair) -> Image.Image:
        location = (corner[0] + self.offset[0], corner[1] + self.offset[1])
        with suppress(openslide.OpenSlideError):
            return on_glass(self._file.read_region(location, level, size))
        # A bad tile spoils the handle for every thread, so only a new one tells whose tile it is.
        try:
            with openslide.OpenSlide(self._name) as fresh:
                return on_glass(fresh.read_region(location, level, size))
        except openslide.OpenSlideError as error:
            raise self._damaged(corner, error) from error

    def close(self) -> None:
        self._file.close()
