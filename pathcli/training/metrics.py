"""F_d and F_c, from a confusion matrix of paired and unpaired nuclei.

For C classes the matrix is (C + 2, C + 2), truths by predictions. Index C is a nucleus whose class
is not known, which counts for detection alone; index C + 1 is "no partner".
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pathcli.nuclei.matching import Pairs

RESAMPLES = 2000

Counts = NDArray[np.int64]
Scores = NDArray[np.float64]


def class_indices(allowed: NDArray[np.bool_]) -> NDArray[np.intp]:
    return np.where(allowed.sum(axis=1) == 1, allowed.argmax(axis=1), allowed.shape[1])


def confusion(
    truths: NDArray[np.intp], calls: NDArray[np.intp], pairs: Pairs, classes: int
) -> Counts:
    counts = np.zeros((classes + 2, classes + 2), np.int64)
    np.add.at(counts, (truths[pairs[:, 0]], calls[pairs[:, 1]]), 1)
    np.add.at(counts[:, -1], np.delete(truths, pairs[:, 0]), 1)
    np.add.at(counts[-1], np.delete(calls, pairs[:, 1]), 1)
    return counts


def detection_counts(counts: Counts) -> tuple[Counts, Counts, Counts]:
    """TP, FP and FN. Like the functions below, this takes one matrix or a stack of them."""
    return counts[..., :-1, :-1].sum((-2, -1)), counts[..., -1, :].sum(-1), counts[..., -1].sum(-1)


def f_d(counts: Counts) -> Scores:
    tp, fp, fn = detection_counts(counts)
    return _ratio(2 * tp, 2 * tp + fp + fn)


def f_c(counts: Counts) -> Scores:
    """HoVer-Net's score, in which a wrong class costs twice what a miss does."""
    paired = counts[..., :-2, :-2]
    right = paired.diagonal(axis1=-2, axis2=-1)
    wrong = paired.sum(-1) + paired.sum(-2) - 2 * right
    unpaired = counts[..., -1, :-2] + counts[..., :-2, -1] + counts[..., :-2, -2]
    return _ratio(2 * right, 2 * right + 2 * wrong + unpaired)


def mean_f_c(counts: Counts, scored: NDArray[np.bool_]) -> Scores:
    scores = f_c(counts)[..., scored]
    return _ratio(np.nansum(scores, -1), np.isfinite(scores).sum(-1))


def labelled_classes(counts: Counts) -> NDArray[np.bool_]:
    """A class that the labels never use has no F_c."""
    return counts[:-2].sum(-1) > 0


def summarise(counts: Counts, classes: Sequence[str], scored: NDArray[np.bool_]) -> dict[str, Any]:
    tp, fp, fn = map(int, detection_counts(counts))
    by_class = np.where(scored, f_c(counts), np.nan)
    return {
        "f_d": _figure(f_d(counts)),
        "f_c": {name: _figure(score) for name, score in zip(classes, by_class, strict=True)},
        "mean_f_c": _figure(mean_f_c(counts, scored)),
        "tp": tp,
        "fp": fp,
        "fn": fn,
    }


def intervals(
    by_image: Counts, classes: Sequence[str], scored: NDArray[np.bool_]
) -> dict[str, Any]:
    """95% bootstrap intervals of the pooled scores, resampling images."""
    images = len(by_image)
    draws = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    pooled = np.tensordot(draws, by_image, 1)

    def interval(scores: Scores) -> list[float] | None:
        finite = scores[np.isfinite(scores)]
        return (
            np.percentile(finite, [2.5, 97.5]).round(4).tolist()
            if images > 1 and len(finite)
            else None
        )

    by_class = np.where(scored, f_c(pooled), np.nan).T
    return {
        "f_d": interval(f_d(pooled)),
        "f_c": {name: interval(scores) for name, scores in zip(classes, by_class, strict=True)},
        "mean_f_c": interval(mean_f_c(pooled, scored)),
    }


def _ratio(top: NDArray[Any], bottom: NDArray[Any]) -> Scores:
    return top / np.where(bottom > 0, bottom, np.nan)


def _figure(score: Any) -> float | None:
    return round(float(score), 4) if np.isfinite(score) else None
