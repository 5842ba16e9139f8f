"""From what the user typed to a list of inputs."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pathcli.errors import InputError, UsageError, first_line
from pathcli.runtime.files import PathLike, as_paths, size_of
from pathcli.slides.opening import dicom_series, identity, list_slides
from pathcli.slides.pixel_size import check_mpp
from pathcli.survey.survey import Input

LIST_SUFFIXES = (".txt", ".lst", ".list")
MAX_LIST_BYTES = 100_000_000


def expand_inputs(
    typed: PathLike | Iterable[PathLike],
    mpp: float | None,
    mask: bool,
    unchecked: bool,
    roi: PathLike | None = None,
    cells: PathLike | None = None,
) -> list[Input]:
    check_mpp(mpp)
    if not (slides := _slides(typed)):
        raise UsageError("name at least one slide, image or folder")
    drawn, given = (Path(path) if path else None for path in (roi, cells))
    if slides[1:] and drawn and not drawn.is_dir():
        raise UsageError("--roi is one slide's file; for many inputs give a folder of STEM.geojson")
    if slides[1:] and given:
        raise UsageError(f"--cells belongs to one slide, but {typed} holds {len(slides)}")
    return [Input(slide, mpp, drawn, mask, given, len(slides) > 1, unchecked) for slide in slides]


def _slides(inputs: PathLike | Iterable[PathLike]) -> list[Path]:
    """Lists and folders become their slides. An empty folder stays, to fail as an input."""
    found: dict[str, Path] = {}
    for typed in as_paths(inputs):
        is_list = typed.suffix.lower() in LIST_SUFFIXES and not typed.is_dir()
        for given in _listed(typed) if is_list else [typed]:
            inside = list_slides(given) if given.is_dir() else []
            for path in inside if inside and set(inside) != set(dicom_series(given)) else [given]:
                found.setdefault(identity(path), path)
    return list(found.values())


def _listed(listing: Path) -> Iterator[Path]:
    """A path a line, from the current folder or from the list's own."""
    try:
        if size_of(listing) > MAX_LIST_BYTES:
            raise ValueError(f"it is past the limit of {MAX_LIST_BYTES / 1e6:g} MB")
        text = listing.read_text(encoding="utf-8-sig", errors="surrogateescape")
        if "\0" in text:
            raise ValueError("it is not UTF-8 text; save it as UTF-8")
    except (OSError, ValueError, InputError) as error:
        raise UsageError(f"cannot read the list {listing}: {first_line(error)}") from error
    lines = [line.strip().strip('"') for line in text.split("\n")]
    if not (names := [line for line in lines if line and not line.startswith("# ")]):
        raise UsageError(f"the list {listing} names no slide")
    for name in names:
        places = [path for path in (Path(name), listing.parent / name) if os.path.exists(path)]  # noqa: PTH110
        if len(places) == 2 and not places[0].samefile(places[1]):
            raise UsageError(f"{name} in {listing} could be {places[1]} too; give its full path")
        yield places[0] if places else Path(name)
