"""Pairing two sets of points one to one. Both functions give (P, 2) indices."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components, min_weight_full_bipartite_matching
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from pathcli.nuclei.table import Points

Pairs = NDArray[np.intp]
ROUNDING = 1e-9  # the radius is inclusive
GROUP_PAIRS = 600


def match_gated(first: Points, second: Points, radius: float) -> Pairs:
    """The largest matching among pairs within the radius; of those, the shortest in total."""
    near = KDTree(first).sparse_distance_matrix(
        KDTree(second), radius + ROUNDING, output_type="ndarray"
    )
    if len(near) <= GROUP_PAIRS:
        return _match_near(near, radius)
    # The solver's time is quadratic, so clusters that share no point are solved a few at a time.
    count = len(first) + len(second)
    edges = np.ones(len(near), bool), (near["i"], len(first) + near["j"])
    _, cluster = connected_components(sparse.coo_array(edges, (count, count)), directed=False)
    near = near[cluster[near["i"]].argsort(kind="stable")]
    clusters = cluster[near["i"]]
    cuts = np.unique(np.searchsorted(clusters, clusters[GROUP_PAIRS::GROUP_PAIRS]))
    return np.concatenate([_match_near(group, radius) for group in np.split(near, cuts)])


def _match_near(near: NDArray[np.void], radius: float) -> Pairs:
    if not len(near):
        return np.empty((0, 2), np.intp)
    (rows, i), (columns, j) = (np.unique(near[side], return_inverse=True) for side in "ij")
    if len(rows) == len(columns) == len(near):  # nothing competes
        return np.column_stack([rows[i], columns[j]])
    # Each row may take a private stand-in, at a price above any saving in distance.
    own = np.arange(len(rows))
    costs = np.concatenate([near["v"] / radius + 1, np.full(len(rows), len(near) + 3.0)])
    edges = np.concatenate([i, own]), np.concatenate([j, len(columns) + own])
    # Whole numbers: the solver can cycle for ever on costs that differ by rounding alone.
    i, j = min_weight_full_bipartite_matching(sparse.csr_array(((costs * 1e5).round(), edges)))
    real = j < len(columns)
    return np.column_stack([rows[i[real]], columns[j[real]]])


def match_paper(first: Points, second: Points, radius: float) -> Pairs:
    """The shortest assignment over all pairs; those beyond the radius are dropped afterwards."""
    from scipy.optimize import linear_sum_assignment

    distances = cdist(first, second)
    rows, columns = linear_sum_assignment(distances)
    return np.column_stack([rows, columns])[distances[rows, columns] <= radius + ROUNDING]
