"""The learning curve and the confusion matrix."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import NDArray

from pathcli.plots.figures import figure_at
from pathcli.plots.score_names import SCORE_NAMES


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

        steps = [row["step"] for row in validated]
        for index, (name, first) in enumerate(validated[0]["validation"].items() if steps else ()):
            drawn = [key for key in SCORE_NAMES if key in first]
            for key, style in zip(drawn, ("o-", "s--", "^:", "v-."), strict=False):
                values = np.array([row["validation"][name][key] for row in validated], float)
                label = f"{SCORE_NAMES[key]}, {name}"
                scores.plot(steps, values, style, color=f"C{index}", label=label)
            scores.legend(loc="lower right")
        scores.set(title="Validation", xlabel="step", ylim=(0, 1))
        scores.grid(color="0.92")


def plot_confusion(
    counts: Mapping[str, NDArray[np.int64]], classes: Sequence[str], path: Path
) -> None:
    """A panel for each protocol."""
    side = 3.5 + 0.55 * len(classes)
    with figure_at(path, (side * len(counts) + 1, side)) as figure:
        panels = figure.subplots(1, len(counts), squeeze=False)[0]
        for axes, (protocol, matrix) in zip(panels, counts.items(), strict=True):
            rows, columns = (
                np.flatnonzero((np.arange(len(matrix)) != len(classes)) | matrix.any(axis=axis))
                for axis in (1, 0)
            )
            shown = matrix[np.ix_(rows, columns)]
            called, labelled = ([*classes, "untyped", last] for last in ("missed", "no label"))
            names = [labelled[i] for i in rows], [called[i] for i in columns]
            _draw_matrix(axes, pd.DataFrame(shown, *names), f"{protocol} protocol")
            axes.texts[-1].remove()  # nothing is both unlabelled and missed


def plot_calls(table: pd.DataFrame, classes: Sequence[str], path: Path) -> None:
    """Each region's likeliest class, and what `subtype` says of it."""
    side = 3.5 + 0.55 * len(classes)
    with figure_at(path, (2 * side + 1, side)) as figure:
        for axes, column in zip(figure.subplots(1, 2), ("likeliest", "call"), strict=True):
            counts = pd.crosstab(table["label"], table[column].replace("", "no nuclei"))
            names = list(dict.fromkeys([*classes, *counts.columns]))
            _draw_matrix(axes, counts.reindex(index=classes, columns=names, fill_value=0), column)


def _draw_matrix(axes: Axes, counts: pd.DataFrame, title: str) -> None:
    """Shaded by each row's share."""
    values = counts.to_numpy()
    share = values / values.sum(axis=1, keepdims=True).clip(1)
    axes.imshow(share, cmap="Blues", vmin=0, vmax=1)
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if share[row, column] > 0.55 else "black"
        axes.text(column, row, f"{value:,}", ha="center", va="center", color=colour)
    axes.set_xticks(range(counts.shape[1]), counts.columns, rotation=30, ha="right")
    axes.set_yticks(range(len(counts)), counts.index)
    axes.set(title=title, xlabel="predicted", ylabel="labelled")
