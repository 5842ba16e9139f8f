"""Finding slides, and choosing the reader for each."""

import os
import re
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path

import openslide
import tifffile
from PIL import UnidentifiedImageError

from pathcli.errors import InputError
from pathcli.runtime.files import size_of
from pathcli.slides.dicom import DicomSlide
from pathcli.slides.plain import PlainImage
from pathcli.slides.scanned import ScannedSlide, open_safely
from pathcli.slides.slide import Slide, unreadable
from pathcli.slides.tiff import TiffSlide
from pathcli.slides.tiff_layout import open_tiff

PLAIN_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp"}
TIFF_SUFFIXES = {".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff"}
SCANNER_SUFFIXES = {".svs", ".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".czi"}
UNREAD_SUFFIXES = {".vsi", ".isyntax", ".i2syntax", ".kfb", ".sdpc", ".nd2", ".lif"}
SUFFIXES = {".dcm", *PLAIN_SUFFIXES, *TIFF_SUFFIXES, *SCANNER_SUFFIXES, *UNREAD_SUFFIXES}
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_slide(path: Path) -> Slide:
    try:
        return _open(path)
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist") from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} is not a slide or image that pathcli reads, or is cut short; "
            "it reads OpenSlide's formats, TIFF, OME-TIFF, PNG and JPEG"
        ) from error
    except Exception as error:  # a damaged header breaks a parser in any way at all
        raise unreadable(path, error) from error


def _open(path: Path) -> Slide:
    if path.is_dir():
        if files := dicom_series(path):
            return DicomSlide(path, files)
        raise InputError(f"{path} is a folder, and holds no slide or more than one")
    if not size_of(path):
        raise InputError(f"{path} is empty; copy it again, whole")
    suffix = path.suffix.lower()
    if suffix in UNREAD_SUFFIXES:
        raise InputError(f"{path} is in a format that pathcli does not read; save it as OME-TIFF")
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor == "dicom":
        return DicomSlide(path, files_of(path))
    if vendor not in (None, "generic-tiff", "aperio"):
        return ScannedSlide(path, path)
    if vendor is None and suffix in {".dcm", *SCANNER_SUFFIXES}:  # it may start with a thumbnail
        raise InputError(
            f"{path} is cut short, without its data folder, or not a bright-field slide; "
            "copy it again, whole"
        )
    if not _start(path).startswith(TIFF_STARTS):
        return PlainImage(path)
    # OpenSlide decodes several times slower, and misreads 16 bits, planes and OME's pixel size.
    with ExitStack() as stack:
        tiff = stack.enter_context(open_tiff(path))
        if vendor == "aperio" and _needs_openslide(tiff):
            return ScannedSlide(path, path)
        slide = TiffSlide(path, tiff)
        stack.pop_all()
        return slide


def _needs_openslide(tiff: tifffile.TiffFile) -> bool:
    """OpenSlide knows Aperio's JPEG 2000, and fills a missing tile from another level."""
    pages = [level.keyframe for level in tiff.series[0].levels]
    is_whole_jpeg = all(page.compression == 7 and all(page.databytecounts) for page in pages)
    return any(pages[0].databytecounts) and not is_whole_jpeg


def list_slides(folder: Path) -> list[Path]:
    """The slides directly in a folder, and its subfolders that are DICOM slides."""
    subfolders = filter(Path.is_dir, folder.glob("[!.]*"))
    return sorted([*_slide_files(folder), *filter(dicom_series, subfolders)])


def _slide_files(folder: Path) -> list[Path]:
    """Without hidden files or pathcli's own previews."""
    return [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith(".") and not path.name.endswith(".preview.png")
        if (path.suffix.lower() in SUFFIXES or is_dicom(path)) and not path.is_dir()
    ]


def is_dicom(path: Path) -> bool:
    """Scanners also name such files IM0001 or 1.2.840.7."""
    if re.fullmatch(r"(\.\d+)?", path.suffix) and path.name != "DICOMDIR":
        with suppress(OSError):
            return path.is_file() and _start(path)[128:] == b"DICM"
    return path.suffix.lower() == ".dcm"


def dicom_series(folder: Path) -> list[Path]:
    """A folder's DICOM files, if they are one slide and it holds no other, snapshots aside."""
    with suppress(OSError):
        files = [path for path in _slide_files(folder) if path.suffix.lower() not in PLAIN_SUFFIXES]
        if all(map(is_dicom, files)) and len({*map(_series_id, files)} - {None}) <= 1:
            return sorted(files, key=lambda path: not _series_id(path))  # one that opens is first
    return []


def identity(path: Path) -> str:
    """The same for two paths to one slide: any file of a DICOM series opens all of it."""
    return (is_dicom(path) and _series_id(path)) or os.path.realpath(path)


def name_of(slide: Path) -> str:
    """What its results are named after. The dots in a DICOM folder's name mark no extension."""
    return slide.resolve().name if slide.is_dir() else slide.stem


def files_of(slide: Path) -> list[Path]:
    """All that holds its pixels."""
    if slide.is_dir():
        return dicom_series(slide)
    if is_dicom(slide):
        others = (path for path in _slide_files(slide.parent) if is_dicom(path) and path != slide)
        return [slide, *(path for path in others if _series_id(path) == _series_id(slide))]
    data = slide.with_suffix("").glob("*") if slide.suffix.lower() == ".mrxs" else ()
    return [slide, *sorted(filter(Path.is_file, data))]


def _series_id(path: Path) -> str | None:
    return _read_series_id(path.absolute(), path.stat().st_mtime_ns) if path.is_file() else None


@lru_cache(maxsize=100_000)
def _read_series_id(path: Path, version: int) -> str | None:
    """`version` is only for the cache."""
    with suppress(openslide.OpenSlideError, OSError), open_safely(path) as file:
        return file.properties.get("dicom.SeriesInstanceUID")
    return None


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(132)
