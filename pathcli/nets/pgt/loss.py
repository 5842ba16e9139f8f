"""Hungarian matching and the training loss (section 2.3, Eq. 4), with deep supervision."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from pathcli.nets.pgt.consistency import Teacher, consistency_loss
from pathcli.nets.pgt.model import PGT, Features, Prediction
from pathcli.nets.pgt.outline import outline_loss

GATE_UM = 3.5  # a query farther than this from a nucleus cannot be its match
SIGMA_UM = 1.25  # of the Gaussians on the proposal map
WEIGHTS = {
    "map": 1.0,
    "nucleus": 2.0,
    "point": 0.25,
    "class": 1.5,
    "tumour": 0.75,
    "shift": 1.0,
    "outline": 6.0,
}


class Truth(NamedTuple):
    """The N labelled nuclei of one image."""

    points: Tensor  # (N, 2) x and y in pixels
    allowed: Tensor  # (N, classes) the classes that it may be: all of them, if unknown
    tumour: Tensor  # (N,) 1, 0, or NaN if unknown
    weight: Tensor  # (N,) of its class and tumour terms
    instance: Tensor  # (N,) its number in the image's mask; 0 if it has no outline


def pgt_losses(
    net: PGT,
    images: Tensor,
    masks: Tensor,
    truths: list[Truth],
    class_weights: Tensor,
    mpp: float,
    teacher: Teacher | None = None,
) -> dict[str, Tensor]:
    """The weighted terms, whose sum is the loss."""
    features = net.encode(images)
    gate_px = GATE_UM / mpp
    # An untrained map has peaks everywhere; the strongest are negatives enough.
    peaks = [
        found[: 2 * len(truth.points) + 32]
        for found, truth in zip(net.propose(features), truths, strict=True)
    ]
    queries = [
        _add_missed(found, t.points, gate_px) for found, t in zip(peaks, truths, strict=True)
    ]
    predictions = net.decode(features, queries)

    # The floor keeps a nearly empty batch from weighing more than a full one.
    count = max(sum(len(truth.points) for truth in truths), 16 * len(truths))
    padded = Truth(*(pad_sequence(list(field), True) for field in zip(*truths, strict=True)))
    proposed = pad_sequence(
        [images.new_ones(len(found), dtype=torch.bool) for found in peaks], True
    )
    proposed = F.pad(proposed, (0, predictions[0].valid.shape[1] - proposed.shape[1]))

    terms: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=images.device))
    terms["map"] = _map_loss(features.centre_logits, truths, net.config.proposal_stride, mpp)
    for prediction in predictions:
        pairs = match(prediction, padded.points, [len(t.points) for t in truths], gate_px)
        for name, term in _query_losses(
            prediction, padded, pairs, proposed, class_weights, mpp
        ).items():
            terms[name] = terms[name] + term / len(predictions)
    if net.outliner:
        terms["outline"] = _outline_loss(net, features, predictions[-1], pairs, padded, masks)
    if teacher:
        terms["shift"] = consistency_loss(teacher, features, predictions[-1], proposed, mpp)
    return {name: WEIGHTS[name] * term / count for name, term in terms.items()}


def _add_missed(peaks: Tensor, points: Tensor, gate_px: float) -> Tensor:
    """Nuclei with no proposal join the queries, so that the decoder learns to type any point."""
    missed = points[(torch.cdist(points, peaks) > gate_px).all(dim=1)]
    return torch.cat([peaks, missed + torch.randn_like(missed) * gate_px / 6])


@torch.no_grad()
def match(prediction: Prediction, points: Tensor, counts: list[int], gate_px: float) -> Tensor:
    """(3, P) image, query and truth indices of the cheapest one-to-one pairs within the gate."""
    distance = torch.cdist(prediction.points, points) / gate_px
    cost = distance - prediction.nucleus_logits.sigmoid()[..., None]
    barred = 100.0
    cost = (
        cost.where((distance <= 1) & prediction.valid[..., None], barred).nan_to_num(barred).cpu()
    )
    pairs = []
    for image, count in enumerate(counts):
        queries, truths = map(torch.from_numpy, linear_sum_assignment(cost[image, :, :count]))
        found = torch.stack([torch.full_like(queries, image), queries, truths])
        pairs.append(found[:, cost[image, queries, truths] < barred])
    return torch.cat(pairs, dim=1).to(points.device)


def _query_losses(
    prediction: Prediction,
    truth: Truth,
    pairs: Tensor,
    proposed: Tensor,
    class_weights: Tensor,
    mpp: float,
) -> dict[str, Tensor]:
    image, query, nucleus = pairs
    matched = torch.zeros_like(prediction.nucleus_logits)
    matched[image, query] = 1
    entropy = F.binary_cross_entropy_with_logits(
        prediction.nucleus_logits, matched, reduction="none"
    )
    focal = entropy * (prediction.nucleus_logits.sigmoid() - matched) ** 2

    # The allowed classes' probabilities are summed: an unknown class costs nothing.
    allowed = truth.allowed[image, nucleus]
    log_p = prediction.class_logits[image, query].log_softmax(dim=1)
    own_weight = truth.weight[image, nucleus]
    weight = own_weight * (allowed * class_weights).sum(dim=1) / allowed.sum(dim=1)

    tumour = truth.tumour[image, nucleus]
    error_px = prediction.points[image, query] - truth.points[image, nucleus]
    return {
        "nucleus": (focal * proposed).sum(),
        "point": mpp * error_px.abs().sum(),
        "class": -(weight * log_p.masked_fill(~allowed, -math.inf).logsumexp(dim=1)).sum(),
        "tumour": F.binary_cross_entropy_with_logits(
            prediction.tumour_logits[image, query],
            tumour.nan_to_num(),
            tumour.isfinite() * own_weight,
            reduction="sum",
        ),
    }


def _outline_loss(
    net: PGT, features: Features, found: Prediction, pairs: Tensor, truth: Truth, masks: Tensor
) -> Tensor:
    """Rays are measured from the network's own points, as they will be drawn."""
    reach, loss = net.config.outline_reach_px or 0, found.points.new_zeros(())
    pairs = pairs[:, truth.instance[pairs[0], pairs[2]] > 0]
    for image in pairs[0].unique().tolist():
        _, query, nucleus = pairs[:, pairs[0] == image]
        points, own = found.points[image, query].detach(), truth.instance[image, nucleus]
        rays = net.outline(features, image, found.queries[image, query], points)
        loss = loss + outline_loss(rays, points, own, masks[image], reach)
    return loss


def _map_loss(logits: Tensor, truths: list[Truth], stride: int, mpp: float) -> Tensor:
    """Cross-entropy against a Gaussian on each nucleus, per unit of a Gaussian's mass."""
    sigma = SIGMA_UM / mpp / stride
    reach = torch.arange(-math.ceil(3 * sigma), math.ceil(3 * sigma) + 1, device=logits.device)
    _, rows, columns = logits.shape
    target = torch.zeros_like(logits)
    for own, truth in zip(target, truths, strict=True):
        centres = truth.points[:, None] / stride
        cells = centres.long() + torch.cartesian_prod(reach, reach)
        cells = cells.clamp(min=0).minimum(cells.new_tensor([columns - 1, rows - 1]))
        height = torch.exp(-((cells + 0.5 - centres) ** 2).sum(dim=-1) / (2 * sigma**2))
        index = cells[..., 1] * columns + cells[..., 0]
        own.view(-1).scatter_reduce_(0, index.flatten(), height.flatten(), "amax")
    entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="sum")
    return entropy / (math.pi * sigma**2)
