import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from pathcli.nuclei import matching
from pathcli.nuclei.matching import match_gated, match_paper
from pathcli.nuclei.seams import Seams


@pytest.mark.parametrize("seed", range(30))
def test_gated_matching_is_the_largest_then_the_shortest(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.integers(0, 40, (rng.integers(0, 50), 2)).astype(float) for _ in range(2))
    distances = cdist(first, second)
    best = distances[linear_sum_assignment(np.where(distances <= 6, distances, 1e6))]
    pairs = match_gated(first, second, 6)
    assert len(set(pairs[:, 0])) == len(set(pairs[:, 1])) == len(pairs) == (best <= 6).sum()
    assert distances[tuple(pairs.T)].sum() == pytest.approx(best[best <= 6].sum(), abs=0.01)


def test_the_paper_protocol_can_lose_a_true_pair():
    truths, found = np.array([[0.0, 0], [30, 1]]), np.array([[27.0, 1], [60, 30]])
    assert match_gated(truths, found, 6).tolist() == [[1, 0]]
    truths, found = np.array([[0.0, 0], [30, 0]]), np.array([[27.0, 0], [60, 0]])
    assert len(match_paper(truths, found, 6)) == 0


@pytest.mark.parametrize("match", [match_gated, match_paper])
def test_the_radius_is_inclusive(match):
    assert len(match(np.array([[0.1, 0]]), np.array([[6.1, 0]]), 6)) == 1
    assert len(match(np.array([[0.1, 0]]), np.array([[6.11, 0]]), 6)) == 0


@pytest.mark.parametrize("seed", range(10))
def test_tiles_that_disagree_slightly_report_each_nucleus_once(seed):
    rng = np.random.default_rng(seed)
    nuclei = np.mgrid[3:198:9, 3:198:9].reshape(2, -1).T + rng.uniform(-1, 1, 2) * 2
    seams, reported = Seams(radius=5), []
    for top in range(0, 200, 50):
        for left in range(0, 200, 50):
            seen = np.flatnonzero((np.abs(nuclei - (left + 25, top + 25)) < 25 + 16).all(axis=1))
            placed = nuclei[seen] + rng.uniform(-1.5, 1.5, (len(seen), 2))
            reported += seen[seams.claim(placed, (left, top, left + 50, top + 50))].tolist()
    assert sorted(reported) == list(range(len(nuclei)))


def test_solving_clusters_apart_gives_the_same_matching(monkeypatch):
    first, second = np.random.default_rng(0).uniform(0, 100, (2, 600, 2))
    together = match_gated(first, second, 3)
    monkeypatch.setattr(matching, "GROUP_PAIRS", 20)
    assert sorted(match_gated(first, second, 3).tolist()) == sorted(together.tolist())
