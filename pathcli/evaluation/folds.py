"""Cross-validation by patient, calibration, and the baseline that i-ViT is held against."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from pathcli.errors import InputError
from pathcli.evaluation.fields import Field, balanced_weights, label_table
from pathcli.inference.windows import Evidence
from pathcli.nets.ivit import GRADES
from pathcli.nuclei.tokens import MEASUREMENTS

Learner = Callable[[list[Field], list[Field], int], list[Evidence]]
"""From training fields, held-out ones and the fold's number, the evidence of those held out."""


def usable(fields: Sequence[Field], classes: Sequence[str], patients: int) -> list[Field]:
    """The fields that have nuclei to learn from; each class needs that many patients."""
    kept = [field for field in fields if len(field.chosen)]
    for number, name in enumerate(classes):
        if (have := len({f.region.patient for f in kept if f.label == number})) < patients:
            raise InputError(
                f"'{name}' has nuclei to learn from in {have} patients, and needs {patients}; add "
                'patients, or if its regions are not tumour, set selection.keep = "all" in a recipe'
            )
    return kept


def baseline_learner(classes: Sequence[str]) -> Learner:
    """The paper's boosted trees, on the shares of the grades and the nuclei's measurements."""
    from sklearn.ensemble import GradientBoostingClassifier

    def describe(field: Field) -> NDArray[np.float64]:
        chosen = field.chosen
        shares = np.bincount(chosen["grade"], minlength=GRADES) / max(len(chosen), 1)
        spread = chosen[MEASUREMENTS].agg(["median", "std"]).fillna(0).to_numpy(float)
        return np.concatenate([shares, spread.ravel()])

    def learn(training: list[Field], held_out: list[Field], fold: int) -> list[Evidence]:
        training = usable(training, classes, 1)
        trees = GradientBoostingClassifier(max_depth=2, max_features="sqrt", random_state=0)
        trees.fit(
            [*map(describe, training)], [f.label for f in training], balanced_weights(training)
        )
        logits = trees.predict_log_proba([*map(describe, held_out)]).clip(-30)
        return [Evidence(x, len(f.chosen), f.found) for x, f in zip(logits, held_out, strict=True)]

    return learn


def patient_folds(fields: Sequence[Field], folds: int, seed: int) -> NDArray[np.intp]:
    """Each field's fold. Patients are dealt out class by class, so every fold has its share."""
    table = label_table(fields)
    labels = table.groupby("patient")["label"].mean().sample(frac=1, random_state=seed)
    order = labels.sort_values(kind="stable").index
    return order.get_indexer(table["patient"]) % folds


def cross_validate(
    fields: Sequence[Field], folds: NDArray[np.intp], learn: Learner
) -> list[Evidence]:
    evidence: dict[int, Evidence] = {}
    for fold in range(folds.max() + 1):
        out = folds == fold
        found = learn([*compress(fields, ~out)], [*compress(fields, out)], fold + 1)
        evidence.update(zip(np.flatnonzero(out).tolist(), found, strict=True))
    return [evidence[index] for index in range(len(fields))]


def fit_logit_scale(fields: Sequence[Field], evidence: Sequence[Evidence]) -> float:
    """The factor that best calibrates held-out logits: 0 if they tell nothing.

    As in Platt's method the targets stop short of certainty, by more where patients are few.
    """
    logits = np.array([one.logits for one in evidence])
    classes, patients = logits.shape[1], len({field.region.patient for field in fields})
    doubt = 2 / (patients / classes + 2)
    targets = (1 - doubt) * np.eye(classes)[[field.label for field in fields]] + doubt / classes
    weighted = balanced_weights(fields)[:, None] * targets

    def entropy(scale: float) -> float:
        return -(weighted * log_softmax(scale * logits, axis=1)).sum()

    return round(float(minimize_scalar(entropy, bounds=(0, 4)).x), 3)
