"""Labelled images: what `train` learns from and `eval` scores against."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pathcli.errors import InputError
from pathcli.nuclei.read import numbers, read_delimited, read_nuclei
from pathcli.nuclei.table import points_of
from pathcli.slides.pixel_size import PixelSize, pixel_size
from pathcli.slides.slide import open_slide
from pathcli.training.layouts import Layout
from pathcli.training.recipe import Source

EDGE_TOLERANCE_UM = 2.0  # published labels overshoot their images slightly


@dataclass(frozen=True)
class Example:
    image: Path
    size: tuple[int, int]
    pixel_size: PixelSize
    labels: Path
    nuclei: pd.DataFrame


def load_examples(source: Source, layout: Layout, split: str) -> list[Example]:
    listed = _listed_mpp(Path(source.path) / "labels.csv")
    examples = []
    for image, labels in layout.split(split):
        with open_slide(image) as slide:
            mpp = source.mpp or listed.get(image.name) or layout.mpp
            scale, size = pixel_size(slide, mpp, in_batch=True), slide.size
        nuclei = read_for_image(labels, size, scale, source)
        if nuclei.attrs.get("region_px2", np.inf) < 0.8 * size[0] * size[1]:
            raise InputError(
                f"{labels} labels only a region of {image.name}, and the rest would count as "
                "background; crop the image to it, or delete the region if the rest is empty"
            )
        examples.append(Example(image, size, scale, labels, nuclei))
    return examples


def _listed_mpp(path: Path) -> dict[str, float]:
    if not path.is_file():
        return {}
    try:
        table = read_delimited(path, ["image", "mpp"])
        return dict(
            zip((Path(name).name for name in table["image"]), numbers(table["mpp"]), strict=True)
        )
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def read_for_image(
    path: Path, size: tuple[int, int], scale: PixelSize, source: Source
) -> pd.DataFrame:
    nuclei = read_nuclei(path, source.type_names)
    points, slack = points_of(nuclei), EDGE_TOLERANCE_UM / scale.mpp
    outside = points[((points < -slack) | (points > np.add(size, slack))).any(axis=1)]
    if len(outside):
        raise InputError(
            f"{path}: {len(outside)} points lie outside the {size[0]} × {size[1]} image, such as "
            f"({outside[0, 0]:g}, {outside[0, 1]:g}); give x and y in its full-resolution pixels"
        )
    return rename_classes(nuclei, source.rename)


def rename_classes(nuclei: pd.DataFrame, rename: Mapping[str, str]) -> pd.DataFrame:
    new_names = {old.casefold(): new for old, new in rename.items()}
    renamed = {
        label: "|".join(new_names.get(name.casefold(), name) for name in _options(label))
        for label in nuclei["class"].unique()
    }
    return nuclei.assign(**{"class": nuclei["class"].astype(object).map(renamed)})


def _options(label: str) -> list[str]:
    return [name.strip() for name in label.split("|") if name.strip()]


def class_names(tables: Iterable[pd.DataFrame]) -> list[str]:
    """The classes that tables name. Spellings that differ only in case are one class."""
    names = {
        name for table in tables for label in table["class"].unique() for name in _options(label)
    }
    return sorted({name.casefold(): name for name in sorted(names)}.values(), key=str.casefold)


def allowed_classes(nuclei: pd.DataFrame, classes: Sequence[str], path: Path) -> NDArray[np.bool_]:
    """(N, classes): which classes each nucleus may be. One of unknown class may be any."""
    known = [name.casefold() for name in classes]
    if strange := [name for name in class_names([nuclei]) if name.casefold() not in known]:
        raise InputError(
            f"{path} has the class '{strange[0]}', which is not one of {', '.join(classes)}; "
            f"map it with --rename '{strange[0]}=CLASS', or '{strange[0]}=' to leave it untyped"
        )
    codes, labels = pd.factorize(nuclei["class"])
    rows = [np.isin(known, _options(label.casefold()) or known) for label in labels]
    return np.array(rows, bool).reshape(-1, len(classes))[codes]
