"""What a nucleus model makes of a batch of tiles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathcli.errors import ModelError
from pathcli.model import MicroNetModel, Model, NucleusModel, PGTModel
from pathcli.nuclei import outlines
from pathcli.nuclei.outlines import Floats
from pathcli.nuclei.table import Points

OWN_NUCLEUS_UM = 3.0  # a proposal this near a given point is the same nucleus


class Found(NamedTuple):
    """N nuclei, in a tile's own pixels. A model leaves out what it cannot tell."""

    points: Points
    scores: Floats
    probabilities: Floats  # (N, classes)
    tumour: Floats | None = None
    rays: Floats | None = None  # (N, RAYS)
    stains: Floats | None = None  # (N, 2)

    def only(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> "Found":
        columns: list[Any] = [None if column is None else column[rows] for column in self]
        return Found(*columns)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: column for name, column in self._asdict().items() if column is not None}


@torch.inference_mode()
def examine(
    model: NucleusModel, images: NDArray[np.uint8], given: Sequence[Points] | None
) -> list[Found]:
    """Each image's nuclei, however weak. Rows for any given points come first, in order."""
    tensor = torch.from_numpy(images)
    if model.device.type == "cuda":
        tensor = tensor.pin_memory().to(model.device, non_blocking=True)
    if isinstance(model, PGTModel):
        return _query(model, tensor, given)
    seeds: Sequence[Points | None] = given or [None] * len(images)
    return [_segment(model, *own) for own in zip(tensor, images, seeds, strict=True)]


def check_finite(model: Model, *outputs: Tensor) -> None:
    if not all(output.isfinite().all() for output in outputs):
        raise ModelError(
            f"model {model.name} gave numbers that are not finite; its weights may be damaged"
            + (", or too large for half precision: try --device cpu" if outputs[0].is_cuda else "")
        )


def _query(model: PGTModel, images: Tensor, given: Sequence[Points] | None) -> list[Found]:
    net, config = model.net, model.config
    features = net.encode(images)
    queries = net.propose(features)
    # The proposals stay as context, so a nucleus's type hardly depends on which others were given.
    for index, own in enumerate(given or ()):
        points = torch.from_numpy(own).to(queries[index])
        others = (torch.cdist(queries[index], points) > OWN_NUCLEUS_UM / config.mpp).all(dim=1)
        queries[index] = torch.cat([points, queries[index][others]])
    out = net.decode(features, queries)[-1]
    offsets = out.points.new_tensor([config.class_offsets.get(name, 0) for name in config.classes])
    columns = (
        out.points.double(),
        out.nucleus_logits.sigmoid(),
        (out.class_logits + offsets).softmax(dim=-1),
        (out.tumour_logits + config.tumour_offset).sigmoid(),
    )
    check_finite(model, features.centre_logits, *columns)
    arrays = [column.cpu().numpy() for column in columns[: 3 + config.predicts_tumour]]
    return [Found(*(x[index, : len(own)] for x in arrays)) for index, own in enumerate(queries)]


def _segment(
    model: MicroNetModel, image: Tensor, pixels: NDArray[np.uint8], seeds: Points | None
) -> Found:
    output = model.net.segment(image)
    check_finite(model, output)
    chances, mpp = output.cpu().numpy(), model.config.mpp
    inside = 1 - chances[..., 0]
    centres = outlines.find_centres(inside, mpp) if seeds is None else seeds
    rays = outlines.trace(inside, centres, mpp)
    votes = outlines.mean_inside(chances, centres, rays)[:, 1:] + 1e-12
    scores = votes.sum(axis=1)
    stains = outlines.stain_densities(pixels, centres, rays)
    return Found(centres, scores, votes / scores[:, None], None, rays, stains)
