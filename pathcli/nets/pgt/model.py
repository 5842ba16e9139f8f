"""The whole network (figure 1): `encode` an image, then `decode` its proposals or given points."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from pathcli.nets.pgt.backbone import PromptedSwin
from pathcli.nets.pgt.config import PATCH_PX, PGTConfig
from pathcli.nets.pgt.deformable import DecoderLayer, Encoder, Neck, nearest_queries
from pathcli.nets.pgt.grouping import GroupingClassifier
from pathcli.nets.pgt.layers import MLP, float32_on_cpu, sample_at
from pathcli.nets.pgt.outline import OutlineHead
from pathcli.nets.pgt.proposals import ProposalMap, find_peaks


class Features(NamedTuple):
    pixels: Tensor  # (B, H, W, 3), standardised
    levels: list[Tensor]  # (B, h, w, D) each, from the encoder
    detail: Tensor  # (B, H/4, W/4, C)
    centre_logits: Tensor  # (B, H/stride, W/stride)


class Prediction(NamedTuple):
    """One stage's answer to Q queries an image, padded to the longest list in the batch."""

    valid: Tensor  # (B, Q)
    points: Tensor  # (B, Q, 2) x and y in pixels
    nucleus_logits: Tensor  # (B, Q)
    class_logits: Tensor  # (B, Q, classes)
    tumour_logits: Tensor  # (B, Q)
    queries: Tensor  # (B, Q, D)


class QueryHead(nn.Module):
    """Moves a query's point, and says whether it is a nucleus and whether it is a tumour cell's."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(MLP(width, width), nn.GELU())
        self.out = nn.Linear(width, 4)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        out = self.out(self.hidden(queries)).float()
        return PATCH_PX * out[..., :2], out[..., 2], out[..., 3]


class PGT(nn.Module):
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, config: PGTConfig, classes: int) -> None:
        super().__init__()
        self.config = config
        self.prompted = True  # False while pre-tuning: no prompts and no grouping (section 2.4)
        width, layers = config.width, config.decoder_layers
        self.prompts = nn.Parameter(torch.randn(config.prompts, config.embed_width))
        self.backbone = PromptedSwin(config)
        self.neck = Neck(config)
        self.encoder = Encoder(config)
        self.proposals = ProposalMap(config)
        self.to_query = nn.Sequential(
            nn.Linear(config.detail_width + width, width), nn.LayerNorm(width)
        )
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(layers))
        self.heads = nn.ModuleList(QueryHead(width) for _ in range(layers + 1))
        self.plain_classifier = MLP(width, width, classes)
        self.classifiers = nn.ModuleList(GroupingClassifier(config, classes) for _ in range(layers))
        reach = config.outline_reach_px
        self.outliner = OutlineHead(config, reach) if reach else None
        self.register_buffer("pixel_mean", 255 * torch.tensor([0.485, 0.456, 0.406]), False)
        self.register_buffer("pixel_std", 255 * torch.tensor([0.229, 0.224, 0.225]), False)

    def forward(self, images: Tensor, points: list[Tensor] | None = None) -> Prediction:
        """Find and type the nuclei of (B, H, W, 3) uint8 images, or type the given points."""
        features = self.encode(images)
        return self.decode(features, self.propose(features) if points is None else points)[-1]

    def encode(self, images: Tensor) -> Features:
        prompted = self.prompted and self.config.prompted_backbone
        prompts = self.prompts if prompted else self.prompts.detach()[:0]
        # By whole rows: broadcasting over an axis of three is several times slower.
        mean, std = (x.repeat(images.shape[2], 1) for x in (self.pixel_mean, self.pixel_std))
        pixels = (images.float() - mean).div_(std)
        first, *rest = self.backbone(pixels, prompts)
        levels = [level.float() for level in self.encoder(self.neck(rest))]
        return Features(pixels, levels, *self.proposals(first, levels[0]))

    def propose(self, features: Features) -> list[Tensor]:
        return find_peaks(features.centre_logits, self.config.proposal_stride)

    @float32_on_cpu
    def decode(self, features: Features, points_by_image: list[Tensor]) -> list[Prediction]:
        """While training, the proposal stage's prediction and every layer's; else the last one."""
        device = features.detail.device
        # One spare row keeps shapes whole when no image has a query.
        points = pad_sequence([*points_by_image, torch.zeros(1, 2, device=device)], True)[:-1]
        counts = torch.tensor([len(own) for own in points_by_image], device=device)
        valid = torch.arange(points.shape[1], device=device) < counts[:, None]
        size_px = PATCH_PX * points.new_tensor(features.detail.shape[2:0:-1])
        with torch.autocast(device.type, enabled=False):
            nearest = nearest_queries(points, valid, self.config.neighbours)

        where = points / size_px
        local = [sample_at(features.detail, where), sample_at(features.levels[0], where)]
        queries = self.to_query(torch.cat(local, dim=-1))
        prior = sample_at(features.centre_logits.detach()[..., None], where)[..., 0]

        predictions = []
        for stage, head in enumerate(self.heads):
            if stage:
                queries = self.decoder[stage - 1](
                    queries, points, size_px, nearest, features.levels
                )
            offset, nucleus, tumour = head(queries)
            refined = points + offset
            if self.training or stage == len(self.decoder):
                classes = self._classify(stage, queries, valid).float()
                predictions.append(
                    Prediction(valid, refined, prior + nucleus, classes, tumour, queries)
                )
            points = refined.detach()
        return predictions

    @float32_on_cpu
    def outline(self, features: Features, image: int, queries: Tensor, points: Tensor) -> Tensor:
        """(N, RAYS) lengths in pixels, for some of one image's queries."""
        assert self.outliner
        return self.outliner(features.pixels[image], features.detail[image], queries, points)

    def _classify(self, stage: int, queries: Tensor, valid: Tensor) -> Tensor:
        if stage and self.prompted and self.config.grouping:
            return self.classifiers[stage - 1](queries, valid, self.prompts)
        return self.plain_classifier(queries)

    def observe(
        self, layers: Iterable[nn.Module], watch: Callable[..., None], images: Iterable[Tensor]
    ) -> None:
        """Encodes batches of images, calling `watch` with each of the layers and its inputs."""
        hooks = [layer.register_forward_pre_hook(watch) for layer in layers]
        for batch in images:
            self.encode(batch.to(self.prompts.device))
        for hook in hooks:
            hook.remove()

    def adopt(self, other: "PGT") -> None:
        """Take all of a network's weights except those that belong to its classes."""
        per_class = ("class_tokens", "into_classes.mixing", "plain_classifier.fc2")
        shared = {
            name: tensor
            for name, tensor in other.state_dict().items()
            if not any(part in name for part in per_class)
        }
        self.load_state_dict(shared, strict=False)
