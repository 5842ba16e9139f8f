"""Calling the subtype of one region, or of a slide's annotations."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from pathcli.analyses.analysis import Analysis, Report, Result, Table, checks_of
from pathcli.errors import InputError
from pathcli.formats.annotations import Annotation, whole_image
from pathcli.formats.content import Listing
from pathcli.inference.ivit import INDETERMINATE, IViTModel
from pathcli.inference.loading import DEFAULT_SUBTYPER, load_as, load_model, load_stage
from pathcli.inference.model import Model
from pathcli.inference.stage import Stage
from pathcli.inference.windows import Evidence, decide, pool, weigh
from pathcli.nuclei.table import points_of
from pathcli.nuclei.tokens import choose_nuclei, resized
from pathcli.runtime.files import PathLike
from pathcli.runtime.journal import Journal
from pathcli.runtime.progress import Progress, no_progress
from pathcli.survey.survey import Input, Survey

GREY = (128, 128, 128)
CALLS = Table(
    "summary.csv",
    commands=("subtype",),
    first=("input", "region", "status", "error", "label", "reason", "nuclei", "nuclei_found"),
    by_class={"p_": lambda report: report.get("probabilities", {})},
    last=("in_slide_call", "mpp", "mpp_source", "model", "note", "tissue_mm2"),
    added=("command", "output", "model_sha256", "classes", "excluded_mm2", "warnings"),
    known_by={"input", "status", "nuclei_found"},
)
# Whole names of classes. "Tumor with necrosis" is tumour, and "Tumor stroma" is neither.
TUMOUR = r"(tumou?r|carcinoma|cancer|p?rcc|type [12])( with .*)?"
NOT_TUMOUR = (
    r"(non|not?)[- ]?(tumou?r|cancer)|stroma|necrosis|immune cells|normal|benign|other|art[ei]fact"
)


def subtype(
    image: PathLike,
    *,
    roi: PathLike | None = None,
    mask: bool = True,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    unchecked: bool = False,
    device: str = "auto",
    progress: Progress = no_progress,
) -> dict[str, Any]:
    """Call a region, or the annotations in `roi`, writing nothing.

    Returns what `pathcli subtype --json` prints.
    """
    input = Input(Path(image), mpp, Path(roi) if roi else None, mask, unchecked=unchecked)
    with Subtype(model, device).open(input, Journal(progress)) as result:
        return result.report()


class Subtype(Analysis):
    command, tag, tables = "subtype", "subtype", (CALLS,)
    preview_suffix, lists_inputs = "subtype.preview.png", True

    def __init__(self, model: PathLike | Model | None, device: str) -> None:
        """A grader given as `model` stands in for the nucleus stage of the shipped i-ViT."""
        given, self._grader = load_model(model or DEFAULT_SUBTYPER, device), None
        if given.config.tells_tumour and given.config.architecture != "ivit":
            self._grader = load_stage(given, device, outlines=True)
            given = load_model(DEFAULT_SUBTYPER, str(given.device))
        self.model = load_as(IViTModel, given, device)

    @property
    def stage(self) -> Stage:
        return self._grader or self.model.stage

    def models(self) -> Sequence[Model | None]:
        return [self.model, *self.stage]

    @contextmanager
    def analyse(self, survey: Survey) -> Iterator[Result]:
        view, size = survey.view, survey.view.slide.size
        annotations = survey.annotations or whole_image(size)
        verdicts, attended = self._call(survey, annotations)
        report = {"input": str(view.slide.path), **verdicts, **survey.report()}
        report |= {"size_px": list(size), "note": self._note(), **self.provenance(survey)}
        report["nuclei_models"] = [part.name for part in self.stage if part]
        report["colors"] = {name: list(rgb) for name, rgb in self.model.palette.items()}

        def draw_preview(path: Path) -> None:
            from pathcli.plots.subtype_preview import Call, draw_call

            call = Call(report, survey.thumbnail, survey.left_out, annotations, attended)
            draw_call(path, view.at(self.model.config.mpp).as_scanned().without_journal(), call)

        features = _features(report, annotations)
        content = Listing({"pathcli_subtype": report}, _rows(report), features)
        yield Result(content, lambda: report, draw_preview, survey.areas)

    def listing(self, done: Sequence[tuple[Input, Report]]) -> Listing:
        def features() -> Iterator[dict[str, Any]]:
            for input, report in done:
                if report["status"] == "ok":
                    size = tuple(report["size_px"])
                    drawn = [own for own in input.annotations(size) if not own.is_ignored]
                    yield from _features(report, drawn or whole_image(size))

        reports = [report for _, report in done]
        rows = [row for report in reports for row in _rows(report)]
        return Listing({"pathcli_subtype": reports}, rows, features())

    def _call(self, survey: Survey, annotations: list[Annotation]) -> tuple[Report, pd.DataFrame]:
        """The verdicts, and the kept nuclei, in µm, with the `attention` paid to each."""
        counted = _counted(annotations)
        view, model, config = survey.view, self.model, self.model.config
        nuclei, size = self.stage.measure(view, survey.area), view.pixel_size

        def read(some: list[Annotation]) -> tuple[list[Evidence], pd.DataFrame]:
            """The evidence at the pixel size and at both ends of its error, and the kept nuclei."""
            own = nuclei[survey.area_of(some).contains(points_of(nuclei))]
            chosen = choose_nuclei(own, size[:2], config.nucleus_grades, config.selection)
            logits, attention = weigh(model, view, chosen)
            doubted = [weigh(model, view.stretched(f), resized(chosen, f))[0] for f in size.doubt]
            evidence = [Evidence.of(x, chosen, len(own), config) for x in (logits, *doubted)]
            return evidence, chosen.assign(attention=attention * len(chosen))

        readings, attended = zip(*(read([annotation]) for annotation in annotations), strict=True)
        whole = [pool([*compress(column, counted)]) for column in zip(*readings, strict=True)]
        if pd.concat(compress(attended, counted)).index.has_duplicates:  # the annotations overlap
            whole = read([*compress(annotations, counted)])[0]
        verdicts = _verdict(model, whole)
        if survey.annotations:
            verdicts["regions"] = [
                {"region": annotation.name, **_verdict(model, own), "in_slide_call": counts}
                | {"tissue_mm2": survey.physical(survey.area_of([annotation]).area_mm2)}
                for annotation, own, counts in zip(annotations, readings, counted, strict=True)
            ]
        return verdicts, pd.concat(attended).groupby(level=0).first()

    def _note(self) -> str:
        config, used = self.model.config, self.stage.detector
        parts = [f"trained on {config.trained_on}"]
        if config.assumes:
            parts.append(f"assumes that {config.assumes}")
        if used.sha256 != config.detector.sha256:
            parts.append(f"calibrated on the nuclei of {config.detector.name}, not of {used.name}")
        return "; ".join(parts)


def _counted(annotations: list[Annotation]) -> list[bool]:
    """The slide's call rests on those classified as tumour, or else on the unclassified ones."""
    names = [own.classification.partition(":")[0].strip().lower() for own in annotations]
    tumour = [bool(re.fullmatch(TUMOUR, name)) for name in names]
    plain = [name in ("", "region*") for name in names]
    for annotation, name, *known in zip(annotations, names, tumour, plain, strict=True):
        if len(set(names)) > 1 and not any(known) and not re.fullmatch(NOT_TUMOUR, name):
            raise InputError(
                f"is the class '{annotation.classification}' in --roi tumour? "
                "Classify its annotations as Tumor or as Other"
            )
    return next(filter(any, (tumour, plain)), [True] * len(names))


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


def _rows(report: Report) -> list[dict[str, Any]]:
    """One for the slide, then one for each of its annotations."""
    parts = [report, *(report | own for own in report.get("regions", ()))]
    return [CALLS.row(own) | checks_of(own) for own in parts]


def _features(report: Report, annotations: list[Annotation]) -> Iterator[dict[str, Any]]:
    """A QuPath annotation for each region, classified by its call."""
    for annotation, row in zip(annotations, _rows(report)[-len(annotations) :], strict=True):
        colour = report["colors"].get(row["label"], GREY)
        properties = {
            "objectType": "annotation",
            "name": annotation.name or Path(report["input"]).name,
            "classification": {"name": row["label"], "color": colour},
            "measurements": {k: v for k, v in row.items() if k.startswith(("p_", "nuclei"))},
            "metadata": {k: row[k] for k in ("input", "reason", "model", "note") if row[k]},
        }
        geometry = shapely.geometry.mapping(annotation.shape)
        yield {"type": "Feature", "geometry": geometry, "properties": properties}
