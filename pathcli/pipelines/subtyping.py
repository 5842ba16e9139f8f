"""Calling the subtype of one region, or of a slide's annotations."""

import re
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pathcli.errors import UsageError
from pathcli.files import PathLike
from pathcli.journal import Journal
from pathcli.model import DEFAULT_SUBTYPER, IViTModel, Model, load_model, load_stage
from pathcli.nuclei.table import points_of
from pathcli.nuclei.tokens import choose_nuclei, resized
from pathcli.pipelines.detection import provenance
from pathcli.pipelines.roi import Annotation, Drawn, Scope, survey, whole_image
from pathcli.pipelines.scale import open_view
from pathcli.pipelines.windows import Evidence, decide, measure_nuclei, pool, weigh
from pathcli.runtime import Progress, no_progress
from pathcli.slides.tissue import Tissue
from pathcli.slides.view import View

INDETERMINATE = "indeterminate"
NOT_TUMOUR = "ignore|stroma|necros|immune|normal|benign|other|art[ei]fact"


def subtype(
    image: PathLike,
    *,
    roi: PathLike | None = None,
    mask: bool = True,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Call a region, or the annotations in `roi`, writing nothing.

    Returns what `pathcli subtype --json` prints.
    """
    loaded = load_subtyper(model, device)
    with open_view(Path(image), mpp, loaded.stage.detector) as view:
        journal = Journal(progress)
        return call_slide(view, survey(view, journal, roi, mask), loaded, journal).report


def load_subtyper(model: PathLike | Model | None, device: str) -> IViTModel:
    """A nucleus model stands in for the nucleus stage of the shipped i-ViT."""
    loaded = load_model(model or DEFAULT_SUBTYPER, device)
    if isinstance(loaded, IViTModel):
        return loaded
    stage = load_stage(loaded, device, outlines=True)
    if not stage.detector.config.tells_tumour:
        raise UsageError(
            f"model {loaded.name} neither calls regions nor tells tumour nuclei; "
            "give an i-ViT or a grader"
        )
    return replace(load_subtyper(None, str(loaded.device)), stage=stage)


@dataclass(frozen=True)
class Call:
    report: dict[str, Any]
    tissue: Tissue
    annotations: list[Annotation]  # the whole image, where none were given
    nuclei: pd.DataFrame  # the kept ones, in µm, with the `attention` paid to each


def call_slide(view: View, scope: Scope, model: IViTModel, journal: Journal) -> Call:
    slide, config, drawn = view.slide, model.config, scope.annotations
    nuclei = measure_nuclei(view, scope.area, model.stage, journal)
    annotations = drawn or whole_image(slide.size)

    def read(some: list[Annotation]) -> tuple[list[Evidence], pd.DataFrame]:
        """The evidence at the pixel size and at both ends of its error, and the kept nuclei."""
        size, own = view.pixel_size, nuclei[Drawn(some, view).contains(points_of(nuclei))]
        chosen = choose_nuclei(own, size[:2], config.nucleus_grades, config.selection)
        logits, attention = weigh(model, view, chosen, journal)
        doubted = [
            weigh(model, view.stretched(f), resized(chosen, f), journal)[0] for f in size.doubt
        ]
        evidence = [Evidence.of(x, chosen, len(own), config) for x in (logits, *doubted)]
        return evidence, chosen.assign(attention=attention * len(chosen))

    readings, attended = zip(*(read([annotation]) for annotation in annotations), strict=True)
    counted = _counted(annotations)
    whole = [pool([*compress(column, counted)]) for column in zip(*readings, strict=True)]
    if pd.concat(compress(attended, counted)).index.has_duplicates:  # the annotations overlap
        whole = read([*compress(annotations, counted)])[0]
    report = {"input": str(slide.path), **_verdict(model, whole)}
    if drawn:
        report["regions"] = [
            {"region": annotation.name, **_verdict(model, own), "in_slide_call": counts}
            | {"tissue_mm2": round(Drawn([annotation], view).area_mm2, 6)}
            for annotation, own, counts in zip(drawn, readings, counted, strict=True)
        ]
    report |= {"tissue_mm2": round(scope.area.area_mm2, 6), "area_source": scope.source}
    report |= {"size_px": list(slide.size), "note": _note(model), **provenance(view, model)}
    report["nuclei_models"] = [part.name for part in model.stage if part]
    return Call(report, scope.tissue, annotations, pd.concat(attended).groupby(level=0).first())


def _counted(annotations: list[Annotation]) -> list[bool]:
    """The slide's call rests on those classified as tumour, or else on those that may be."""
    names = [annotation.classification.partition(":")[0].lower() for annotation in annotations]
    tumour = [name in ("tumor", "tumour") for name in names]
    possible = [not re.search(NOT_TUMOUR, name) for name in names]
    return next(filter(any, (tumour, possible)), [True] * len(names))


def _verdict(model: IViTModel, readings: list[Evidence]) -> dict[str, Any]:
    evidence, classes = readings[0], model.config.classes
    chances, reason = decide(model.config, evidence)
    if not reason and any(other.logits.argmax() != chances.argmax() for other in readings):
        reason = "the call changes within the error of the estimated pixel size; give --mpp"
    return {
        "label": INDETERMINATE if reason else classes[chances.argmax()],
        "reason": reason,
        "probabilities": dict(zip(classes, np.round(chances, 4).tolist(), strict=True)),
        "nuclei": evidence.kept,
        "nuclei_found": evidence.found,
    }


def _note(model: IViTModel) -> str:
    config, detector = model.config, model.stage.detector
    parts = [f"trained on {config.trained_on}"]
    if config.assumes:
        parts.append(f"assumes that {config.assumes}")
    if detector.sha256 != config.detector.sha256:
        parts.append(f"calibrated on the nuclei of {config.detector.name}, not of {detector.name}")
    return "; ".join(parts)
