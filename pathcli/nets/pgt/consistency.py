"""A loss against answers that change when the picture moves by a few pixels, or blurs.

Patches and windows make Swin see a moved picture differently. The averaged network looks at one, in
focus, and the learning one is drawn to its answer (a mean teacher: Tarvainen and Valpola, 2017).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pathcli.nets.pgt.layers import cell_centres, sample_at
from pathcli.nets.pgt.model import PGT, Features, Prediction

FARTHEST_PX = 24
RIM_PX = 8  # the two pictures differ near their edges
SAME_UM = 2.0
MAP_WEIGHT, SCORE_WEIGHT, CLASS_WEIGHT = 0.4, 10.0, 1.5


class Teacher(NamedTuple):
    net: PGT
    images: Tensor  # the batch before it was blurred or compressed


def consistency_loss(
    teacher: Teacher, features: Features, found: Prediction, counted: Tensor, mpp: float
) -> Tensor:
    """Summed over the proposal map, and over the (B, Q) `counted` queries."""
    net, images = teacher
    size = found.points.new_tensor(images.shape[2:0:-1])
    shift = torch.randint(-FARTHEST_PX, FARTHEST_PX + 1, (2,))
    with torch.no_grad():
        moved = net.encode(images.roll(shift.tolist(), dims=(2, 1)))
        theirs = net.decode(moved, net.propose(moved))[-1]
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
    scores, twin = (twins * (theirs.nucleus_logits.sigmoid() * theirs.valid)[:, None]).max(dim=2)
    classes = theirs.class_logits.take_along_dim(twin[..., None], dim=1).softmax(dim=2)
    mistyped = F.kl_div(found.class_logits.log_softmax(dim=2), classes, reduction="none").sum(dim=2)
    errors = SCORE_WEIGHT * (found.nucleus_logits.sigmoid() - scores) ** 2
    errors = errors + CLASS_WEIGHT * scores * mistyped
    return (
        MAP_WEIGHT * (divergence * in_both(cells)).sum()
        + (errors * counted * in_both(found.points)).sum()
    )
