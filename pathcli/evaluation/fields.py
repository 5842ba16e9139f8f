"""Labelled regions with their nuclei, which are found once and cached."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pathcli import __version__
from pathcli.datasets.examples import Example, read_instances
from pathcli.datasets.regions import Region
from pathcli.errors import InputError
from pathcli.formats.read import read_nuclei
from pathcli.inference.ivit import IViTModel
from pathcli.inference.stage import Stage
from pathcli.inference.windows import Evidence, weigh
from pathcli.nuclei import outlines
from pathcli.nuclei.table import points_of
from pathcli.nuclei.tokens import choose_nuclei
from pathcli.runtime.files import replacing, sha256, short_hash
from pathcli.runtime.progress import Progress
from pathcli.slides.normalisation import Normalisation
from pathcli.slides.opening import files_of, open_slide
from pathcli.slides.pixel_size import PixelSize, pixel_size
from pathcli.slides.plain import PlainImage
from pathcli.slides.slide import Slide
from pathcli.slides.view import View
from pathcli.survey.survey import Input, Survey, survey

HELD_PIXELS = 500_000_000  # images past this are read again for each window


@dataclass(frozen=True)
class Field:
    region: Region
    label: int
    digest: str  # of the image file
    pixel_size: PixelSize
    normalisation: Normalisation | None  # that of the i-ViT
    chosen: pd.DataFrame
    found: int  # nuclei, kept or not
    held: Slide | None
    refusal: str | None = None

    @contextmanager
    def view(self, mpp: float) -> Iterator[View]:
        with nullcontext(self.held) if self.held else open_slide(self.region.image) as slide:
            yield View(slide, self.pixel_size, mpp, normalisation=self.normalisation)

    def evidence(self, model: IViTModel) -> Evidence:
        with self.view(model.config.mpp) as view:
            logits, _ = weigh(model, view, self.chosen)
        return Evidence.of(logits, self.chosen, self.found, model.config)


def load_fields(
    regions: Sequence[Region], model: IViTModel, unchecked: bool, progress: Progress
) -> list[Field]:
    config, fields, room = model.config, [], HELD_PIXELS
    numbers = {name.casefold(): number for number, name in enumerate(config.classes)}
    if strange := [region for region in regions if region.label.casefold() not in numbers]:
        raise InputError(
            f"{strange[0].image} is labelled '{strange[0].label}', which is not one of "
            f"{', '.join(config.classes)}; map it with --rename '{strange[0].label}=CLASS'"
        )
    progress("finding nuclei", 0, len(regions))
    for region in regions:
        with ExitStack() as stack:
            slide = stack.enter_context(open_slide(region.image))
            digest = sha256(files_of(region.image)[0])[:16]
            view = View(slide, pixel_size(slide, region.mpp, in_batch=True), config.mpp)
            surveyed = survey(Input(region.image, unchecked=unchecked), view, [*model.stage, model])
            view, refusal = surveyed.view, None if unchecked else surveyed.refusal
            if region.masks and config.nucleus_grades:
                nuclei = _from_masks(region.masks, view)
            else:
                nuclei = _cached_nuclei(surveyed, digest, model.stage)
            room -= slide.size[0] * slide.size[1]
            held = slide if isinstance(slide, PlainImage) and room > 0 else None
            if held:
                stack.pop_all()  # it stays open, and is not decoded again
        size, label = view.pixel_size, numbers[region.label.casefold()]
        chosen = choose_nuclei(nuclei, size[:2], config.nucleus_grades, config.selection)
        normalisation = config.seen(view).normalisation
        fields.append(
            Field(region, label, digest, size, normalisation, chosen, len(nuclei), held, refusal)
        )
        progress("finding nuclei", len(fields), len(regions))
    return fields


def _cached_nuclei(surveyed: Survey, digest: str, stage: Stage) -> pd.DataFrame:
    view, area = surveyed.view, surveyed.area
    key = (
        __version__,
        digest,
        view.pixel_size[:2],
        area.area_mm2,
        [part.sha256 for part in stage if part],
    )
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = home / "pathcli" / f"{short_hash(repr(key))}.parquet"
    with suppress(OSError, ValueError):
        return pd.read_parquet(path)
    nuclei = stage.measure(view, area)
    with suppress(OSError), replacing(path) as temporary:  # a read-only home costs only time
        nuclei.to_parquet(temporary)
    return nuclei


def _from_masks(path: Path, view: View) -> pd.DataFrame:
    """The archive's own nuclei, measured as a grader's would be."""
    nuclei, size = read_nuclei(path), view.pixel_size
    mask = read_instances(Example(view.slide.path, view.slide.size, size, path, nuclei))
    rays = outlines.trace(outlines.erode(mask).astype(np.float32), points_of(nuclei), size.mpp)
    return nuclei.assign(**outlines.measure(rays[..., None] * outlines.DIRECTIONS * size[:2]))


def label_table(fields: Sequence[Field]) -> pd.DataFrame:
    return pd.DataFrame([(f.region.patient, f.label) for f in fields], columns=["patient", "label"])


def balanced_weights(fields: Sequence[Field]) -> NDArray[np.float64]:
    """Classes weigh the same, and a patient with many regions little more than one with few."""
    table = label_table(fields)
    weights = table.groupby(["label", "patient"])["label"].transform("size") ** -0.75
    weights /= weights.groupby(table["label"]).transform("sum")
    return (weights / weights.sum()).to_numpy()
