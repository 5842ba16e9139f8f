"""Finding and typing the nuclei of a slide."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from pathcli.analyses.analysis import Analysis, Result
from pathcli.analyses.counting import REGIONS, SUMMARY, Counter, table_of
from pathcli.errors import UsageError
from pathcli.formats.content import Detections
from pathcli.inference.loading import load_stage
from pathcli.inference.model import Model
from pathcli.inference.stage import Stage
from pathcli.nuclei.table import OUTLINE_COLUMNS, SIZE_COLUMNS, TUMOUR
from pathcli.runtime.files import PathLike
from pathcli.runtime.progress import Progress, no_progress
from pathcli.survey.survey import Input, Survey


def detect(
    slide: PathLike,
    *,
    roi: PathLike | None = None,
    mask: bool = True,
    outlines: PathLike | bool = False,
    model: PathLike | Model | None = None,
    mpp: float | None = None,
    unchecked: bool = False,
    threshold: float | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
) -> pd.DataFrame:
    """Find and type the nuclei of a slide or image, writing nothing.

    Returns a row per nucleus: `x` and `y` in full-resolution pixels, `class`, `score`, and
    `p_CLASS` for each class. `outlines`, which may name a Micro-Net, adds measurements and a
    shapely `outline`. The table's `attrs` hold what `pathcli detect --json` prints.
    """
    input = Input(Path(slide), mpp, Path(roi) if roi else None, mask, unchecked=unchecked)
    return table_of(Detect(model, device, outlines, threshold), input, progress)


class Detect(Analysis):
    command, tag, tables = "detect", "detected", (SUMMARY, REGIONS)
    left_out: ClassVar[list[str]] = [TUMOUR]  # of the model's columns

    def __init__(
        self,
        model: PathLike | Model | None,
        device: str,
        outlines: PathLike | bool = False,
        threshold: float | None = None,
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise UsageError(f"--threshold is a score from 0 to 1, not {threshold:g}")
        self._stage = load_stage(model, device, outlines)
        self.outlines, self.threshold = bool(outlines), threshold

    @property
    def stage(self) -> Stage:
        return self._stage

    def settings(self, input: Input) -> dict[str, Any]:
        return {"outlines": self.outlines, "threshold": self.threshold}

    @contextmanager
    def analyse(self, survey: Survey) -> Iterator[Result]:
        detector, outliner = self.stage
        threshold = detector.config.threshold if self.threshold is None else self.threshold
        provenance = self.provenance(survey) | {"threshold": threshold}
        provenance |= outliner.provenance("outliner") if outliner else {}
        unasked = self.left_out + ([] if self.outlines else OUTLINE_COLUMNS)
        # Closed here, so that the readers stop before the slide closes.
        with closing(self.stage.run(survey.view, survey.area, threshold, self.outlines)) as tables:
            asked = (table.drop(columns=unasked, errors="ignore") for table in tables)
            if self.outlines and not survey.view.pixel_size.is_known:
                asked = (table.assign(**dict.fromkeys(SIZE_COLUMNS, math.nan)) for table in asked)
            nuclei = Counter(survey, detector, asked)
            drawn_by = (outliner or detector) if self.outlines else None
            yield Result(
                Detections({"pathcli": provenance}, nuclei, detector.palette),
                lambda: nuclei.report() | provenance,
                lambda path: nuclei.draw_preview(path, drawn_by),
                survey.areas,
            )
