"""Two ways to teach that a nucleus may differ from its neighbours, as lymphocytes in tumours do."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from pathcli.datasets.augment import Random
from pathcli.nuclei.table import Points

NEIGHBOURS, NEIGHBOURHOOD_UM = 6, 25.0
PASTE_RADIUS_UM = (3.5, 6.0)


def neighbour_disagreement(points_um: Points, allowed: NDArray[np.bool_]) -> NDArray[np.float64]:
    """The share of each nucleus's nearest neighbours that cannot be of its class."""
    ranks = range(2, NEIGHBOURS + 2)
    near = KDTree(points_um).query(points_um, ranks, distance_upper_bound=NEIGHBOURHOOD_UM)[1]
    theirs = np.insert(allowed, len(allowed), True, axis=0)[near]
    return (~(theirs & allowed[:, None]).any(axis=2)).mean(axis=1)


def copy_paste(
    image: Image.Image,
    points: Points,
    allowed: NDArray[np.bool_],
    count: int,
    mpp: float,
    rng: Random,
) -> tuple[Image.Image, Points, NDArray[np.intp]]:
    """Copies up to `count` nuclei into gaps elsewhere; gives their new places and their rows.

    Every class is copied as often, so the seam around a copy tells nothing of its class.
    """
    typed = np.flatnonzero(~allowed.all(axis=1))
    if not count or not len(typed):
        return image, points[:0], typed[:0]
    _, kind, sizes = np.unique(allowed[typed], axis=0, return_inverse=True, return_counts=True)
    chances = 1 / (sizes[kind] + 5)
    rows = rng.choice(typed, 4 * count, p=chances / chances.sum())
    beside = rng.choice(points, len(rows)) + rng.normal(0, 7 / mpp, (len(rows), 2))
    shifts = (beside - points[rows]).round()
    places, tree = points[rows] + shifts, KDTree(points)
    radii = (0.55 * tree.query(points[rows], [2])[0][:, 0]).clip(*np.divide(PASTE_RADIUS_UM, mpp))
    inside = [(np.minimum(p, image.size - p).min(axis=1) > radii) for p in (places, points[rows])]
    fits = inside[0] & inside[1] & (tree.query(places)[0] > radii + 1 / mpp)

    pasted, done = image.copy(), list[int]()
    for index in np.flatnonzero(fits).tolist():
        if len(done) == count:
            break
        if (np.linalg.norm(places[done] - places[index], axis=1) < 2 * radii[index]).any():
            continue
        reach = int(radii[index]) + 1
        y, x = np.ogrid[-reach : reach + 1, -reach : reach + 1]
        fading = ((radii[index] - np.hypot(x, y)) * mpp + 0.5).clip(0, 1)
        start = points[rows[index]].astype(int) - reach
        piece = image.crop((*start.tolist(), *(start + 2 * reach + 1).tolist()))
        corner = tuple((start + shifts[index]).astype(int).tolist())
        pasted.paste(piece, corner, Image.fromarray((255 * fading).astype(np.uint8)))
        done.append(index)
    return pasted, places[done], rows[done]
