"""The learning curve and the confusion matrix."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pathcli.figures import figure_at
from pathcli.training.metrics import Counts


def plot_learning_curve(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    table = pd.DataFrame(history).set_index("step")
    validated = [row for row in history if "validation" in row]
    with figure_at(path, (11, 4.2)) as figure:
        losses, scores = figure.subplots(1, 2, sharex=True)
        smooth = table.filter(like="loss_").rolling(max(1, len(table) // 40), min_periods=1).mean()
        for name in smooth.columns[smooth.any()]:
            losses.plot(smooth[name], label=name.removeprefix("loss_"))
        losses.set(title="Training loss", xlabel="step", ylim=(0, 1.5 * smooth.median().max() or 1))
        losses.legend(loc="upper right")
        for phase, step in table.reset_index().groupby("phase")["step"].min().items():
            losses.axvline(step, color="0.8", zorder=0)
            losses.text(step, 0, f" {phase}", color="0.4", va="bottom")

        for index, name in enumerate(validated[0]["validation"] if validated else ()):
            for key, label, style in (("f_d", "F_d", "o-"), ("mean_f_c", "mean F_c", "s--")):
                values = np.array([row["validation"][name][key] for row in validated], float)
                steps = [row["step"] for row in validated]
                scores.plot(steps, values, style, color=f"C{index}", label=f"{label}, {name}")
            scores.legend(loc="lower right")
        scores.set(title="Validation, gated protocol", xlabel="step", ylim=(0, 1))
        scores.grid(color="0.92")


def plot_confusion(counts: Mapping[str, Counts], classes: Sequence[str], path: Path) -> None:
    """A panel for each protocol, shaded by each row's share."""
    side = 3.5 + 0.55 * len(classes)
    with figure_at(path, (side * len(counts) + 1, side)) as figure:
        panels = figure.subplots(1, len(counts), squeeze=False)[0]
        for axes, (protocol, matrix) in zip(panels, counts.items(), strict=True):
            rows, columns = (
                np.flatnonzero((np.arange(len(matrix)) != len(classes)) | matrix.any(axis=axis))
                for axis in (1, 0)
            )
            shown = matrix[np.ix_(rows, columns)]
            share = shown / shown.sum(axis=1, keepdims=True).clip(1)
            axes.imshow(share, cmap="Blues", vmin=0, vmax=1)
            for (row, column), value in list(np.ndenumerate(shown))[:-1]:
                colour = "white" if share[row, column] > 0.55 else "black"
                axes.text(column, row, f"{value:,}", ha="center", va="center", color=colour)
            called, labelled = ([*classes, "untyped", last] for last in ("missed", "no label"))
            axes.set_xticks(
                range(len(columns)), [called[i] for i in columns], rotation=30, ha="right"
            )
            axes.set_yticks(range(len(rows)), [labelled[i] for i in rows])
            axes.set(title=f"{protocol} protocol", xlabel="predicted", ylabel="labelled")
