"""Outlines from a map of where nuclei are, and their measurements.

An outline is the length of each of 32 rays from the nucleus's centre. Such a polygon is always
valid, and thousands are traced at once.
"""

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from pathcli.nuclei.table import Points
from pathcli.slides.normalisation import STAINS

RAYS = 32
_ANGLES = np.arange(RAYS) * 2 * np.pi / RAYS
DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
SHORTEST_UM, LONGEST_UM = 1.0, 14.0
ERODED_UM = 0.25  # Micro-Net learns nuclei that are this much thinner, so that neighbours part
SMALLEST_UM2 = 2.0
LEVEL = 0.4  # of its peak; under a half, because the weight on gaps makes the map timid
FAINTEST = 0.1  # a lower level would follow the background
UNSEEN_UM = 2.25  # the radius of a seed at which the map shows nothing
GAP_REACH = 1.4  # a gap counts up to this many times the distance half-way to a neighbour

Floats = NDArray[np.floating]


def erode(instances: NDArray[np.integer]) -> NDArray[np.bool_]:
    """The pixels whose four neighbours belong to their own nucleus."""
    around = np.pad(instances, 1, "edge")
    sides = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    return np.logical_and.reduce([instances > 0, *(side == instances for side in sides)])


def centroids(instances: NDArray[np.integer]) -> tuple[Points, NDArray[np.intp]]:
    """The centre and the area of each nucleus, in the order of their numbers."""
    rows, columns = np.nonzero(instances)
    _, owner, areas = np.unique(instances[rows, columns], return_inverse=True, return_counts=True)
    sums = np.column_stack([np.bincount(owner, columns), np.bincount(owner, rows)])
    return sums / areas[:, None] + 0.5, areas


def find_centres(inside: Floats, mpp: float) -> Points:
    """One for each connected part of the foreground, specks aside."""
    centres, areas = centroids(ndimage.label(inside > 0.5)[0])
    return centres[areas * mpp**2 >= SMALLEST_UM2]


def trace(inside: Floats, centres: Points, mpp: float) -> Floats:
    """(N, RAYS) lengths in pixels: to where `inside` falls, or half-way to a touching nucleus."""
    steps = np.arange(int(LONGEST_UM / mpp) + 1)
    x, y = np.moveaxis(centres[:, None, None] + DIRECTIONS[:, None] * steps[:, None] - 0.5, -1, 0)
    profiles = ndimage.map_coordinates(inside, [y, x], order=1, mode="nearest")

    # A centre may fall in a pale nucleus's hollow, so the level comes from all that is near it.
    near = steps * mpp <= 2 * SHORTEST_UM
    peak = profiles[..., near].max(axis=(1, 2), initial=0)[:, None, None]
    level = np.maximum(LEVEL * peak, FAINTEST)
    above = profiles >= level
    above[..., 0] |= ~(above & near).any(axis=-1)
    above[..., -1] = False
    last = (above[..., :-1] & ~above[..., 1:]).argmax(axis=-1)[..., None]
    before, after = (np.take_along_axis(profiles, last + step, -1) for step in (0, 1))
    edge = (last + ((before - level) / (before - after).clip(1e-6)).clip(0, 1))[..., 0]

    edge[peak[:, 0, 0] < 1.5 * FAINTEST] = UNSEEN_UM / mpp

    half_way = _half_way(centres)
    lengths = np.where(edge <= GAP_REACH * half_way, edge + ERODED_UM / mpp, half_way)
    lengths = ndimage.median_filter(lengths, (1, 3), mode="wrap")  # a lone ray slips through gaps
    return lengths.clip(SHORTEST_UM / mpp)


def _half_way(centres: Points) -> Floats:
    """(N, RAYS) how far each ray runs before it is nearer to another centre."""
    neighbours = KDTree(centres).query(centres, range(2, 10))[1]
    offsets = np.vstack([centres, (1e9, 1e9)])[neighbours] - centres[:, None]
    closing = offsets @ DIRECTIONS.T
    squares = (offsets**2).sum(axis=-1, keepdims=True)
    return np.where(closing > 1e-6, squares / 2 / closing.clip(1e-6), np.inf).min(axis=1)


def parted(lengths: Floats, centres: Points, shortest: float) -> Floats:
    """Draws back the rays that end inside another outline. Neighbours give way alike."""
    lengths, reach = lengths.astype(np.float32), lengths.max(axis=1, initial=0)
    pairs = KDTree(centres).query_pairs(2 * reach.max(initial=0), output_type="ndarray")
    own, other = np.concatenate([pairs, pairs[:, ::-1]]).T
    apart = (centres[own] - centres[other]) @ (1, 1j)  # as complex numbers, for their angles
    near = np.abs(apart) < reach[own] + reach[other]
    own, other, apart = own[near], other[near], apart[near].astype(np.complex64)
    turns = np.exp(1j * _ANGLES).astype(np.complex64)
    # An outline that reaches round a neighbour's centre has no tip inside it, so both go half-way.
    facing = (np.angle(apart) * (RAYS / 2 / np.pi)).round().astype(int) % RAYS
    held = np.abs(apart) < 1.25 * lengths[other, facing]
    for rows, away in ((other[held], apart[held]), (own[held], -apart[held])):
        closing = (turns * away[:, None].conj()).real.clip(1e-6)
        np.minimum.at(lengths, rows, np.abs(away[:, None]) ** 2 / 2 / closing)
    row, ray = np.nonzero(np.abs(apart[:, None] + lengths[own] * turns) < reach[other, None])
    own, other, apart = own[row], other[row], apart[row]
    for share in (0.5, 0.6, 0.8, 1, 1, 1):  # a slanting ray must go back farther than it is deep
        tips = apart + lengths[own, ray] * turns[ray]
        before, beyond = np.divmod(np.angle(tips) * (RAYS / 2 / np.pi), 1)
        first, second = (lengths[other, (before.astype(int) + step) % RAYS] for step in (0, 1))
        depth = first + beyond * (second - first) - np.abs(tips)
        own, other, apart, ray, depth = (x[depth > 0] for x in (own, other, apart, ray, depth))
        np.minimum.at(lengths, (own, ray), lengths[own, ray] - share * depth)
    return lengths.clip(shortest)


def cut_to(lengths: Floats, centres: Points, corners: Floats) -> Floats:
    """Ends the rays at a box, given as its top left and bottom right corners."""
    before, after, cut = centres - corners[0], corners[1] - centres, lengths.astype(float)
    near = np.minimum(before, after).min(axis=1) < lengths.max(initial=0)
    room = np.where(DIRECTIONS > 0, after[near, None], before[near, None])
    cut[near] = np.minimum(cut[near], (room / np.abs(DIRECTIONS).clip(1e-9)).min(axis=-1))
    return cut


def mean_inside(
    values: NDArray[np.number], centres: Points, lengths: Floats, table: Floats | None = None
) -> Floats:
    """(H, W, C) -> (N, C), from rings of equal area within the eroded outline.

    With a `table`, the values are looked up in it first.
    """
    rings, (height, width, channels) = 0.9 * np.sqrt((np.arange(4) + 0.5) / 4), values.shape
    radii = lengths[:, None] * rings[:, None]
    x, y = ((centres[:, n, None, None] + radii * DIRECTIONS[:, n]).astype(int) for n in (0, 1))
    cells = y.clip(0, height - 1) * width + x.clip(0, width - 1)
    read = values.reshape(-1, channels).take(cells, axis=0)
    weights = lengths**2 / (lengths**2).sum(axis=1, keepdims=True)
    return (weights[:, None, None] @ (read if table is None else table.take(read))).mean(
        axis=(1, 2)
    )


def stain_densities(pixels: NDArray[np.uint8], centres: Points, lengths: Floats) -> Floats:
    """(N, 2) mean optical densities of haematoxylin and eosin, by colour deconvolution."""
    density = -np.log10(np.arange(1, 257, dtype=np.float32) / 256)
    return (mean_inside(pixels, centres, lengths, density) @ np.linalg.inv(STAINS))[:, :2]


def measure(spokes_um: Floats) -> dict[str, Floats]:
    """From the (N, RAYS, 2) corners of polygons. The axes are those of the matching ellipse."""
    a = np.ascontiguousarray(spokes_um, float).view(complex)[..., 0]
    b = np.roll(a, -1, axis=1)
    triangles, both = (a.conj() * b).imag / 2, a + b
    area = triangles.sum(axis=1)

    def mean(by_triangle: NDArray[np.number]) -> NDArray[np.number]:
        return np.einsum("nr,nr->n", triangles, by_triangle) / area

    # The moments of |z|² and of z² give the sum and the difference of the variances on the axes.
    centre = mean(both) / 3
    total = mean((both * both.conj() - a.conj() * b).real) / 6 - np.abs(centre) ** 2
    difference = np.abs(mean(both**2 - a * b) / 6 - centre**2)
    return {
        "area_um2": area,
        "perimeter_um": np.abs(b - a).sum(axis=1),
        "major_axis_um": np.sqrt(8 * (total + difference)),
        "minor_axis_um": np.sqrt(8 * (total - difference).clip(0)),
    }


def rasterise(shapes: NDArray[np.object_], size: tuple[int, int]) -> NDArray[np.int32]:
    """Each pixel gets the number, from 1, of the shape that holds its centre."""
    instances = np.zeros(size[::-1], np.int32)
    bounds = shapely.bounds(shapes).round().astype(int).clip(0, [*size, *size])
    for number, (shape, (left, top, right, bottom)) in enumerate(zip(shapes, bounds, strict=True)):
        y, x = np.ogrid[top:bottom, left:right]
        instances[top:bottom, left:right][shapely.contains_xy(shape, x + 0.5, y + 0.5)] = number + 1
    return instances
