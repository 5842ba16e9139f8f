"""A loss against answers that change when the picture moves by a few pixels.

Patches and windows make Swin see a moved picture differently. The averaged network looks at one,
and the learning network is drawn to its answer (a mean teacher: Tarvainen and Valpola, 2017).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from pathcli.nets.pgt.layers import cell_centres, sample_at
from pathcli.nets.pgt.model import PGT, Features, Prediction

FARTHEST_PX = 24
RIM_PX = 8  # the two pictures differ near their edges
SAME_UM = 2.0
MAP_WEIGHT, SCORE_WEIGHT = 0.4, 10.0


def consistency_loss(
    teacher: PGT, images: Tensor, features: Features, found: Prediction, counted: Tensor, mpp: float
) -> Tensor:
    """Summed over the proposal map, and over the (B, Q) `counted` queries."""
    size = found.points.new_tensor(images.shape[2:0:-1])
    shift = torch.randint(-FARTHEST_PX, FARTHEST_PX + 1, (2,))
    with torch.no_grad():
        moved = teacher.encode(images.roll(shift.tolist(), dims=(2, 1)))
        theirs = teacher.decode(moved, teacher.propose(moved))[-1]
    shift = shift.to(size)

    def in_both(points: Tensor) -> Tensor:
        low, high = points.minimum(points + shift), points.maximum(points + shift)
        return ((low > RIM_PX) & (high < size - RIM_PX)).all(dim=-1)

    logits = features.centre_logits
    cells = size * cell_centres(*logits.shape[1:], device=size.device)
    where = ((cells + shift) / size).expand(len(images), -1, -1)
    target = sample_at(moved.centre_logits[..., None], where)[..., 0]
    chances = target.sigmoid()
    divergence = F.binary_cross_entropy_with_logits(logits.flatten(1), chances, reduction="none")
    divergence = divergence - F.binary_cross_entropy_with_logits(target, chances, reduction="none")

    twins = torch.cdist(found.points.detach() + shift, theirs.points) < SAME_UM / mpp
    scores = (twins * (theirs.nucleus_logits.sigmoid() * theirs.valid)[:, None]).amax(dim=2)
    errors = (found.nucleus_logits.sigmoid() - scores) ** 2
    return (
        MAP_WEIGHT * (divergence * in_both(cells)).sum()
        + SCORE_WEIGHT * (errors * counted * in_both(found.points)).sum()
    )
