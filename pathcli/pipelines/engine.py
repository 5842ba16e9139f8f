"""Keeping a device busy with tiles: reader threads, batches, and the workers that run a network."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from pathcli.allocator import release_free_memory
from pathcli.errors import ModelError
from pathcli.model import NucleusModel
from pathcli.nuclei.table import Points
from pathcli.pipelines.networks import Found, examine
from pathcli.slides.tiles import Tile, in_batches
from pathcli.slides.view import View
from pathcli.threads import map_ahead, network_threads, usable_cores

TILES_PER_RELEASE = 128
MOST_READERS = 32
MOST_WORKERS = 16  # each holds 150 MB of activations; past this, they share the cores
CPU_BATCH = 1
GPU_WORKERS = 2  # one copies a batch in or out while the other's is computed
GPU_TILE_BYTES, MOST_GPU_BATCH = 400e6, 32


def run_tiles(
    view: View,
    tiles: Sequence[Tile],
    model: NucleusModel,
    given: Callable[[Tile], Points] | None = None,
) -> Generator[Found, None, None]:
    """What the model finds in each tile, or makes of its `given` points, in the tiles' order."""
    cores = network_threads()
    if model.device.type == "cuda":
        workers, readers = GPU_WORKERS, min(usable_cores(), MOST_READERS)
        room = torch.cuda.mem_get_info(model.device)[0] + torch.cuda.memory_reserved(model.device)
        batch_size = int(np.clip(room / workers / GPU_TILE_BYTES, 1, MOST_GPU_BATCH))
    else:  # a tile for each core beats all cores on one tile, most of all on a busy machine
        workers = max(1, min(len(tiles), cores // math.ceil(cores / MOST_WORKERS)))
        readers, batch_size = math.ceil(cores / 4), CPU_BATCH
    examiner = Examiner(model, batch_size)

    def predict(work: tuple[list[Tile], list[NDArray[np.uint8]]]) -> list[Found]:
        batch, images = work
        torch.set_num_threads(max(1, cores // workers))
        return examiner(images, [given(tile) for tile in batch] if given else None)

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        pixels = stack.enter_context(closing(map_ahead(view.read, (t.box for t in tiles), readers)))
        batches = ((own, [next(pixels) for _ in own]) for own in in_batches(tiles, batch_size))
        results = stack.enter_context(closing(map_ahead(predict, batches, workers)))
        for done, found in enumerate(chain.from_iterable(results), start=1):
            yield found
            if done % TILES_PER_RELEASE == 0:
                release_free_memory()


class Examiner:
    """Runs a model on as many images at once as its device has been found to hold."""

    def __init__(self, model: NucleusModel, most: int) -> None:
        self._model, self._most = model.optimised, most
        self._streams: dict[int, torch.cuda.Stream] = defaultdict(torch.cuda.Stream)

    def __call__(self, images: list[NDArray[np.uint8]], given: list[Points] | None) -> list[Found]:
        found: list[Found] = []
        while len(found) < len(images):
            part = slice(len(found), len(found) + self._most)
            try:
                with self._on_device():
                    found += examine(self._model, np.stack(images[part]), given and given[part])
            except torch.OutOfMemoryError as error:
                if (tried := len(images[part])) == 1:
                    raise ModelError(
                        f"{self._model.device} ran out of memory; free it, or use --device cpu"
                    ) from error
                self._most = tried // 2
        return found

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """On a GPU, each worker has its own stream, and half precision where that is fast."""
        device = self._model.device
        with ExitStack() as stack:
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(self._streams[threading.get_ident()]))
                fast = torch.cuda.get_device_capability() >= (7, 0)
                stack.enter_context(torch.autocast("cuda", torch.float16, enabled=fast))
            yield
