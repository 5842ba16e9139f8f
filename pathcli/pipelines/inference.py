"""Slide, tiles, network, table: the one path that `detect`, `train` and `eval` share."""

import math
from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from pathcli.allocator import release_free_memory
from pathcli.errors import ModelError
from pathcli.model import Model
from pathcli.nuclei.seams import Seams
from pathcli.nuclei.table import Points, empty_table, make_table
from pathcli.runtime import Progress, no_progress
from pathcli.slides.tiles import Tile, in_batches, plan_tiles
from pathcli.slides.tissue import Tissue
from pathcli.slides.view import View
from pathcli.threads import map_ahead, network_threads, usable_cores

SAME_NUCLEUS_UM = 2.5  # two tiles' points this close are one nucleus
TILES_PER_RELEASE = 64
GPU_BATCH = 4
MOST_READERS = 16
MOST_WORKERS = 6  # each holds 200 MB of activations


class Found(NamedTuple):
    points: Points  # in the tile's own pixels
    scores: NDArray[np.float32]
    probabilities: NDArray[np.float32]


def find_nuclei(
    view: View, tissue: Tissue, model: Model, threshold: float, progress: Progress = no_progress
) -> Generator[pd.DataFrame, None, None]:
    """A table for each tile, after an empty one that gives the columns."""
    classes = model.config.classes
    tiles = plan_tiles(view, tissue, model.config.network.size_step_px)
    seams = Seams(SAME_NUCLEUS_UM / view.mpp)
    task = view.slide.path.name
    yield empty_table(classes)
    progress(task, 0, len(tiles))
    with closing(_run_tiles(view, tiles, model, threshold)) as results:
        for done, (tile, found) in enumerate(results, start=1):
            points = found.points + tile.box[:2]
            keep = seams.claim(points, tile.core)
            # A nucleus cut by the slide's edge may be placed just outside it.
            points = np.clip(points * view.scale, 0.5, np.subtract(view.slide.size, 0.5))
            keep &= tissue.contains(points)
            yield make_table(points[keep], found.scores[keep], found.probabilities[keep], classes)
            progress(task, done, len(tiles))
            if done % TILES_PER_RELEASE == 0:
                release_free_memory()


def _run_tiles(
    view: View, tiles: list[Tile], model: Model, threshold: float
) -> Generator[tuple[Tile, Found], None, None]:
    """Readers feed batches to the workers that run the network; results keep the tiles' order."""
    on_gpu, cores = model.device.type == "cuda", network_threads()
    # A tile for each core beats all cores on one tile, most of all on a busy machine.
    workers = 1 if on_gpu else max(1, min(len(tiles), cores // math.ceil(cores / MOST_WORKERS)))
    readers = min(usable_cores(), MOST_READERS) if on_gpu else 1 + cores // 8

    def predict(images: NDArray[np.uint8]) -> list[Found]:
        torch.set_num_threads(cores // workers)
        try:
            return _predict(model, images, threshold)
        except torch.OutOfMemoryError as error:
            raise ModelError(
                f"{model.device} ran out of memory; free it, or use --device cpu"
            ) from error

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        pixels = stack.enter_context(closing(map_ahead(view.read, (t.box for t in tiles), readers)))
        batches = (
            np.stack([next(pixels) for _ in batch])
            for batch in in_batches(tiles, GPU_BATCH if on_gpu else 1)
        )
        results = stack.enter_context(closing(map_ahead(predict, batches, workers)))
        yield from zip(tiles, chain.from_iterable(results), strict=True)


@torch.inference_mode()
def _predict(model: Model, images: NDArray[np.uint8], threshold: float) -> list[Found]:
    net = model.net
    features = net.encode(torch.from_numpy(images).to(model.device))
    out = net.decode(features, net.propose(features))[-1]
    scores, probabilities = out.nucleus_logits.sigmoid(), out.class_logits.softmax(dim=-1)
    if not all(
        x.isfinite().all() for x in (features.centre_logits, out.points, scores, probabilities)
    ):
        raise ModelError(
            f"model {model.name} gave numbers that are not finite; its weights may be damaged"
        )
    kept = (out.valid & (scores >= threshold)).cpu().numpy()
    columns = [x.cpu().numpy() for x in (out.points.double(), scores, probabilities)]
    return [Found(*(x[image][keep] for x in columns)) for image, keep in enumerate(kept)]
