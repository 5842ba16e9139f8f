"""Accuracy, precision, recall, F1 and AUC of calls, by region and by patient."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import softmax

from pathcli.evaluation.fields import Field
from pathcli.evaluation.metrics import Scores, figure, interval, ratio, resample
from pathcli.inference.windows import Evidence, pool


def score_calls(
    fields: Sequence[Field], evidence: Sequence[Evidence], classes: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """A patient's regions of one label are pooled, as a slide's annotations are."""
    keys = [(field.region.patient, field.label) for field in fields]
    by_patient = defaultdict(list)
    for key, one in zip(keys, evidence, strict=True):
        by_patient[key].append(one)
    return {
        "by_region": _score(keys, evidence, classes),
        "by_patient": _score(list(by_patient), [*map(pool, by_patient.values())], classes),
    }


def likeliest(evidence: Sequence[Evidence]) -> NDArray[np.intp]:
    """A region with no nuclei to judge by has no class, -1, and counts as wrong."""
    return np.array([one.logits.argmax() if one.kept else -1 for one in evidence])


def _score(
    keys: Sequence[tuple[str, int]], evidence: Sequence[Evidence], classes: Sequence[str]
) -> dict[str, Any]:
    """Intervals come from resampling patients, whose regions are not independent."""
    patients, names = pd.factorize(np.array([patient for patient, _ in keys], object))
    truth, calls = np.array([label for _, label in keys]), likeliest(evidence)
    chances = softmax([one.logits * bool(one.kept) for one in evidence], axis=1)
    # Row 0 counts each once; the rest are the resamples.
    weights = np.vstack([np.ones(len(keys)), resample(len(names))[:, patients]])
    is_class, is_call = (x[:, None] == np.arange(len(classes)) for x in (truth, calls))
    right, labelled, called = (weights @ x for x in (is_class & is_call, is_class, is_call))
    aucs = np.array([_auc(p, own, weights) for p, own in zip(chances.T, is_class.T, strict=True)])
    overall = {
        "accuracy": right.sum(axis=1) / weights.sum(axis=1),
        "auc": ratio(np.nansum(aucs, axis=0), np.isfinite(aucs).sum(axis=0)),
    }
    by_class = {
        "precision": ratio(right, called),
        "recall": ratio(right, labelled),
        "f1": ratio(2 * right, labelled + called),
    }

    def summary(of: Any) -> dict[str, Any]:
        return {name: of(values) for name, values in overall.items()} | {
            name: dict(zip(classes, map(of, values.T), strict=True))
            for name, values in by_class.items()
        }

    counts = {"n": len(keys), "right": int(right[0].sum())}
    return counts | summary(lambda x: figure(x[0])) | {"ci95": summary(lambda x: interval(x[1:]))}


def _auc(scores: Scores, positive: NDArray[np.bool_], weights: Scores) -> Scores:
    """For each row of weights, the chance that a positive outscores a negative; a tie is half."""
    order = scores.argsort()
    starts = np.unique(scores[order], return_index=True)[1]
    ones, zeros = (
        np.add.reduceat((weights * x)[:, order], starts, 1) for x in (positive, ~positive)
    )
    wins = (ones * (zeros.cumsum(axis=1) - zeros / 2)).sum(axis=1)
    return ratio(wins, ones.sum(axis=1) * zeros.sum(axis=1))
