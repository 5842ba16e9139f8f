"""Fitting the offsets that are added to a trained PGT's logits."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import logit

from pathcli.datasets.examples import Example, allowed_classes
from pathcli.evaluation import metrics
from pathcli.evaluation.scoring import pair
from pathcli.nuclei.table import TUMOUR

CANDIDATES = np.arange(-10, 11) / 4
DOUBT = 10  # an offset of 1 must gain this many nuclei's worth, so a small set moves little

Scored = Sequence[tuple[Example, pd.DataFrame]]  # one set's examples, with the nuclei found
Offsets = NDArray[np.float64]


def fit_class_offsets(sets: Sequence[Scored], classes: Sequence[str]) -> dict[str, float]:
    """For the best gated mean F_c, over the sets whose labels tell classes apart."""
    joined = [_joined(own, classes) for own in sets]
    typed = [own for own in joined if len(set(own[0]) - {len(classes)}) > 1]

    def score(offsets: Offsets) -> float:
        counts = [
            metrics.confusion(truths, (logits + offsets).argmax(axis=1), pairs, len(classes))
            for truths, logits, pairs in typed
        ]
        return float(np.mean([metrics.mean_f_c(c, metrics.labelled_classes(c)) for c in counts]))

    if not typed:
        return {}
    best = _climb(score, len(classes), sum(len(truths) for truths, _, _ in typed))
    return {name: offset for name, offset in zip(classes, best.tolist(), strict=True) if offset}


def fit_tumour_offset(sets: Sequence[Scored]) -> float:
    """For the best balanced accuracy at a probability of 0.5."""
    rows = [np.empty((0, 2))]
    for example, found in (own for scored in sets for own in scored if TUMOUR in own[1]):
        truth, call = pair(example, found, "gated").T
        labels = example.nuclei["tumour"].to_numpy(float)
        rows.append(np.column_stack([labels[truth], logit(found[TUMOUR].to_numpy())[call]]))
    labels, logits = np.concatenate(rows).T
    tumour, other = logits[labels == 1], logits[labels == 0]

    def score(offset: Offsets) -> float:
        return float(np.mean(tumour + offset >= 0) + np.mean(other + offset < 0)) / 2

    rarer = min(len(tumour), len(other))
    return float(_climb(score, 1, rarer)[0]) if rarer else 0.0


def _joined(
    scored: Scored, classes: Sequence[str]
) -> tuple[NDArray[np.intp], Offsets, NDArray[np.intp]]:
    """A set as one image: its true classes, its predictions' logits, and their pairs."""
    truths, logits, pairs, start = [], [], [], np.zeros(2, int)
    for example, found in scored:
        allowed = allowed_classes(example.nuclei, classes, example.labels)
        truths.append(metrics.class_indices(allowed))
        logits.append(np.log(found[[f"p_{name}" for name in classes]].to_numpy() + 1e-5))
        pairs.append(pair(example, found, "gated") + start)
        start += len(allowed), len(found)
    return np.concatenate(truths), np.concatenate(logits), np.concatenate(pairs)


def _climb(score: Callable[[Offsets], float], count: int, nuclei: int) -> Offsets:
    """One offset at a time, twice over."""
    best = np.zeros(count)
    for index in [*range(count)] * 2:
        trials = np.where(np.arange(count) == index, CANDIDATES[:, None], best)
        best = max(trials, key=lambda own: score(own) - DOUBT * own @ own / nuclei)
    return best
