"""F_d and F_c, from a confusion matrix of paired and unpaired nuclei; Dice and panoptic quality.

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
    return ratio(2 * tp, 2 * tp + fp + fn)


def f_c(counts: Counts) -> Scores:
    """HoVer-Net's score, in which a wrong class costs twice what a miss does."""
    paired = counts[..., :-2, :-2]
    right = paired.diagonal(axis1=-2, axis2=-1)
    wrong = paired.sum(-1) + paired.sum(-2) - 2 * right
    unpaired = counts[..., -1, :-2] + counts[..., :-2, -1] + counts[..., :-2, -2]
    return ratio(2 * right, 2 * right + 2 * wrong + unpaired)


def mean_f_c(counts: Counts, scored: NDArray[np.bool_]) -> Scores:
    scores = f_c(counts)[..., scored]
    return ratio(np.nansum(scores, -1), np.isfinite(scores).sum(-1))


def labelled_classes(counts: Counts) -> NDArray[np.bool_]:
    """A class that the labels never use has no F_c."""
    return counts[:-2].sum(-1) > 0


def summarise(counts: Counts, classes: Sequence[str], scored: NDArray[np.bool_]) -> dict[str, Any]:
    tp, fp, fn = map(int, detection_counts(counts))
    by_class = np.where(scored, f_c(counts), np.nan)
    return {
        "f_d": figure(f_d(counts)),
        "f_c": {name: figure(score) for name, score in zip(classes, by_class, strict=True)},
        "mean_f_c": figure(mean_f_c(counts, scored)),
        "tp": tp,
        "fp": fp,
        "fn": fn,
    }


def overlaps(truth: NDArray[np.int32], found: NDArray[np.int32], found_count: int) -> Scores:
    """Two masks' shared pixels, their pixels, the summed IoU of pairs over 0.5, their nuclei."""
    both = (truth > 0) & (found > 0)
    areas = np.bincount(truth.ravel()), np.bincount(found.ravel())
    codes, shared = np.unique(
        truth[both].astype(int) * len(areas[1]) + found[both], return_counts=True
    )
    rows, columns = np.divmod(codes, len(areas[1]))
    iou = shared / (areas[0][rows] + areas[1][columns] - shared)
    pixels, nuclei = sum(own[1:].sum() for own in areas), np.count_nonzero(areas[0][1:])
    return np.array([both.sum(), pixels, iou[iou > 0.5].sum(), nuclei + found_count], float)


def outline_scores(sums: Scores) -> dict[str, Scores]:
    shared, pixels, iou, nuclei = sums.T
    # TP + FP/2 + FN/2 is half the nuclei of the two masks.
    return {"dice": ratio(2 * shared, pixels), "pq": ratio(2 * iou, nuclei)}


def summarise_outlines(sums: Scores) -> dict[str, Any]:
    return {name: figure(score) for name, score in outline_scores(sums).items()}


def outline_intervals(by_image: Scores) -> dict[str, Any]:
    pooled = resample(len(by_image)) @ by_image
    return {name: interval(scores) for name, scores in outline_scores(pooled).items()}


def intervals(
    by_image: Counts, classes: Sequence[str], scored: NDArray[np.bool_]
) -> dict[str, Any]:
    """95% bootstrap intervals of the pooled scores, resampling images."""
    pooled = np.tensordot(resample(len(by_image)), by_image, 1)
    by_class = np.where(scored, f_c(pooled), np.nan).T
    return {
        "f_d": interval(f_d(pooled)),
        "f_c": {name: interval(scores) for name, scores in zip(classes, by_class, strict=True)},
        "mean_f_c": interval(mean_f_c(pooled, scored)),
    }


def resample(units: int) -> Counts:
    """(RESAMPLES, units) how often each unit is drawn. One unit gives no resamples."""
    draws = RESAMPLES if units > 1 else 0
    return np.random.default_rng(0).multinomial(units, np.full(units, 1 / units), draws)


def interval(scores: Scores) -> list[float] | None:
    finite = scores[np.isfinite(scores)]
    return np.percentile(finite, [2.5, 97.5]).round(4).tolist() if len(finite) else None


def ratio(top: NDArray[Any], bottom: NDArray[Any]) -> Scores:
    return top / np.where(bottom > 0, bottom, np.nan)


def figure(score: Any) -> float | None:
    return round(float(score), 4) if np.isfinite(score) else None
