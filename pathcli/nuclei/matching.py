"""Pairing two sets of points one to one. Both functions give (P, 2) indices."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from pathcli.nuclei.table import Points

Pairs = NDArray[np.intp]
ROUNDING = 1e-9  # the radius is inclusive


def match_gated(first: Points, second: Points, radius: float) -> Pairs:
    """The largest matching among pairs within the radius; of those, the shortest in total."""
    near = KDTree(first).sparse_distance_matrix(
        KDTree(second), radius + ROUNDING, output_type="ndarray"
    )
    if not len(near):
        return np.empty((0, 2), np.intp)
    # Each of `first` may take a private stand-in, at a price above any saving in distance.
    own = np.arange(len(first))
    costs = np.concatenate([near["v"] / radius + 1, np.full(len(first), len(near) + 3.0)])
    edges = np.concatenate([near["i"], own]), np.concatenate([near["j"], len(second) + own])
    # Whole numbers: the solver can cycle for ever on costs that differ by rounding alone.
    graph = sparse.csr_array(((costs * 1e5).round(), edges))
    pairs = np.column_stack(min_weight_full_bipartite_matching(graph)).astype(np.intp)
    return pairs[pairs[:, 1] < len(second)]


def match_paper(first: Points, second: Points, radius: float) -> Pairs:
    """The shortest assignment over all pairs; those beyond the radius are dropped afterwards."""
    from scipy.optimize import linear_sum_assignment

    distances = cdist(first, second)
    rows, columns = linear_sum_assignment(distances)
    return np.column_stack([rows, columns])[distances[rows, columns] <= radius + ROUNDING]
