"""The nucleus stage: what finds nuclei, and what outlines them if that is another model's job."""

from contextlib import closing
from typing import NamedTuple

import pandas as pd

from pathcli.inference.predictor import Predictor, Wanted
from pathcli.inference.tiling import Tables, examine_nuclei, find_nuclei
from pathcli.nuclei.table import OUTLINE, OUTLINE_COLUMNS, points_of
from pathcli.slides.tiles import Area
from pathcli.slides.view import View


class Stage(NamedTuple):
    detector: Predictor
    outliner: Predictor | None = None

    def run(self, view: View, area: Area, threshold: float, outlines: bool) -> Tables:
        """An area's nuclei, a table for every few tiles."""
        wanted = Wanted(threshold, outlines and self.outliner is None)
        with closing(find_nuclei(view, area, self.detector, wanted)) as found:
            if self.outliner is None:
                yield from found
                return
            # A seed needs its neighbours across a seam, so all are found before any is outlined.
            nuclei = pd.concat(found, ignore_index=True)
        nuclei = nuclei.drop(columns=OUTLINE_COLUMNS, errors="ignore")
        task = f"{view.slide.path.name}, outlines"
        with closing(
            examine_nuclei(view, points_of(nuclei), self.outliner, task, True)
        ) as outlined:
            yield from (nuclei.iloc[own.index].join(own[OUTLINE_COLUMNS]) for own in outlined)

    def measure(self, view: View, area: Area) -> pd.DataFrame:
        """In one table, without the polygons, which would fill the memory."""
        with closing(self.run(view, area, self.detector.config.threshold, True)) as tables:
            return pd.concat((table.drop(columns=OUTLINE) for table in tables), ignore_index=True)
