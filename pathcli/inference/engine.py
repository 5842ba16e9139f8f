"""Keeping a device busy with tiles: reader threads, batches, and the workers that run a network."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice

import numpy as np
import torch
from numpy.typing import NDArray

from pathcli.errors import ModelError
from pathcli.inference.devices import GPU_STREAMS, running_on
from pathcli.inference.predictor import Found, Predictor, Wanted
from pathcli.nuclei.table import Points
from pathcli.runtime.allocator import release_free_memory
from pathcli.runtime.threads import map_ahead, network_threads, usable_cores
from pathcli.slides.tiles import Tile, in_batches
from pathcli.slides.view import View

TILES_PER_RELEASE = 128
MOST_READERS = 32
MOST_WORKERS = 16  # each holds 150 MB of activations; past this, they share the cores
CPU_BATCH = 1
GPU_TILE_BYTES, MOST_GPU_BATCH = 400e6, 32


def run_tiles(
    view: View,
    tiles: Sequence[Tile],
    model: Predictor,
    wanted: Wanted,
    given: Iterator[Points] | None = None,
) -> Generator[Found, None, None]:
    """What the model finds in each tile, or makes of its `given` points, in the tiles' order."""
    cores = network_threads()
    if model.device.type == "cuda":
        workers, readers = GPU_STREAMS, min(usable_cores(), MOST_READERS)
        room = torch.cuda.mem_get_info(model.device)[0] + torch.cuda.memory_reserved(model.device)
        batch_size = int(np.clip(room / workers / GPU_TILE_BYTES, 1, MOST_GPU_BATCH))
    else:  # a tile for each core beats all cores on one tile, most of all on a busy machine
        workers = max(1, min(len(tiles), cores // math.ceil(cores / MOST_WORKERS)))
        readers, batch_size = math.ceil(cores / 4), CPU_BATCH
    model = model.optimised

    def predict(batch: tuple[list[NDArray[np.uint8]], list[Points] | None]) -> list[Found]:
        """On as many images at once as the device has been found to hold."""
        nonlocal batch_size
        (images, points), found = batch, list[Found]()
        torch.set_num_threads(max(1, cores // workers))
        while len(found) < len(images):
            part = slice(len(found), len(found) + batch_size)
            try:
                with running_on(model.device):
                    found += model.predict(np.stack(images[part]), points and points[part], wanted)
            except torch.OutOfMemoryError as error:
                if len(images[part]) == 1:
                    raise ModelError(
                        f"{model.device} ran out of memory; free it, or use --device cpu"
                    ) from error
                batch_size = len(images[part]) // 2
        return found

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        pixels = stack.enter_context(closing(map_ahead(view.read, (t.box for t in tiles), readers)))
        batches = (
            ([*islice(pixels, len(own))], [*islice(given, len(own))] if given else None)
            for own in in_batches(tiles, batch_size)
        )
        results = stack.enter_context(closing(map_ahead(predict, batches, workers)))
        for done, found in enumerate(chain.from_iterable(results), start=1):
            yield found
            if done % TILES_PER_RELEASE == 0:
                release_free_memory()
