"""Labelled images: what `train` learns from and `eval` scores against."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from pathcli.datasets.layouts import UNSPLIT, Layout, find_layout
from pathcli.datasets.source import Source
from pathcli.errors import InputError
from pathcli.formats.delimited import numbers, read_delimited
from pathcli.formats.published import load_mat
from pathcli.formats.read import check_inside, read_nuclei
from pathcli.formats.source import reading
from pathcli.nuclei.outlines import rasterise
from pathcli.nuclei.table import OUTLINE, points_of
from pathcli.slides.opening import open_slide
from pathcli.slides.pixel_size import PixelSize, pixel_size

MAX_MASK_PIXELS = 400_000_000  # outlines are compared as masks, so larger images keep only points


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
            for_all = mpp != listed.get(image.name)  # a size given for this very image is believed
            scale, size = pixel_size(slide, mpp, in_batch=for_all), slide.size
            slide.check_upright(labels)
        nuclei = read_for_image(labels, size, scale, source)
        if nuclei.attrs.get("region_px2", np.inf) < 0.8 * size[0] * size[1]:
            raise InputError(
                f"{labels} labels only a region of {image.name}, and the rest would count as "
                "background; crop the image to it, or delete the region if the rest is empty"
            )
        examples.append(Example(image, size, scale, labels, nuclei))
    return examples


def load_training_split(source: Source) -> list[Example]:
    layout = find_layout(Path(source.path))
    if examples := load_examples(source, layout, UNSPLIT if UNSPLIT in layout.images else "train"):
        return examples
    raise InputError(f"{source.path} has no train split")


def has_outlines(example: Example) -> bool:
    nuclei = example.nuclei
    if math.prod(example.size) > MAX_MASK_PIXELS:
        return False
    if example.labels.suffix.lower() == ".mat" or not len(nuclei):
        return True
    return OUTLINE in nuclei and bool(shapely.area(nuclei[OUTLINE]).all())


def read_instances(example: Example) -> NDArray[np.int32]:
    """The mask in which pixel value k is row k - 1 of the example's nuclei."""
    nuclei, labels = example.nuclei, example.labels
    if labels.suffix.lower() == ".mat":
        mask = load_mat(labels)["inst_map"]
        if mask.shape[::-1] != example.size:
            raise InputError(f"the mask in {labels} is not the size of {example.image}")
        return np.searchsorted(np.union1d(mask, [0]), mask).astype(np.int32)
    if not has_outlines(example):
        raise InputError(
            f"{labels} holds points, but this needs an outline of every nucleus: polygons in "
            f"GeoJSON or a .mat mask, on an image of up to {MAX_MASK_PIXELS:,} pixels"
        )
    return rasterise(np.array(nuclei.get(OUTLINE, []), object), example.size)


def _listed_mpp(path: Path) -> dict[str, float]:
    if not path.is_file():
        return {}
    with reading(path):
        table = read_delimited(path, ["image", "mpp"]).rename(columns=str.lower)
        names = (Path(name).name for name in table["image"])
        return dict(zip(names, numbers(table["mpp"]), strict=True))


def read_for_image(
    path: Path, size: tuple[int, int], scale: PixelSize, source: Source
) -> pd.DataFrame:
    nuclei = read_nuclei(path, source.type_names, scale[:2], math.prod(size) <= MAX_MASK_PIXELS)
    check_inside(points_of(nuclei), size, scale.mpp, path)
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
    """The classes that tables name."""
    return distinct(
        name for table in tables for label in table["class"].unique() for name in _options(label)
    )


def distinct(names: Iterable[str]) -> list[str]:
    """Spellings that differ only in case are one class."""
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
