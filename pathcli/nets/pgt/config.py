"""The sizes of a PGT."""

from dataclasses import dataclass, fields

PATCH_PX = 4
HEAD_WIDTH = 32  # of the backbone's attention heads


@dataclass(frozen=True)
class PGTConfig:
    """The defaults are the compact size."""

    embed_width: int = 96
    depths: tuple[int, ...] = (1, 2, 2)
    mlp_ratio: int = 4
    backbone_heads: tuple[int, ...] = ()  # by stage; by default they span the stage's width
    window: int = 6
    prompts: int = 16
    prompted_backbone: bool = True  # this and the next are the switches of the paper's Table 2
    grouping: bool = True
    extra_level: bool = False  # one more feature level, at half the last stage's resolution
    width: int = 96
    heads: int = 4
    ffn_width: int = 192
    encoder_layers: int = 1
    decoder_layers: int = 2
    sampling_points: int = 2
    neighbours: int = 8
    detail_width: int = 64
    proposal_stride: int = 2
    mixing_width: int = 32
    dropout: float = 0.0
    outline_reach_px: int | None = None  # the outline head's longest ray; None for no head

    def __post_init__(self) -> None:
        sizes = [getattr(self, field.name) for field in fields(self) if field.type is int]
        sizes += [] if self.outline_reach_px is None else [self.outline_reach_px]
        if (
            not all(1 <= size <= 4096 for size in (*sizes, *self.depths, *self.backbone_heads))
            or not 0 <= self.dropout < 1
        ):
            raise ValueError("sizes run from 1 to 4096, and dropout from 0 to 1")
        if not 2 <= len(self.depths) <= 4:
            raise ValueError("depths lists two to four stages")
        if len(self.backbone_heads) not in (0, len(self.depths)):
            raise ValueError("backbone_heads has a number for each stage")
        if (
            self.embed_width % HEAD_WIDTH
            or self.width % self.heads
            or PATCH_PX % self.proposal_stride
        ):
            raise ValueError(
                f"{HEAD_WIDTH} must divide embed_width, heads width, and proposal_stride {PATCH_PX}"
            )

    @property
    def stage_widths(self) -> list[int]:
        return [self.embed_width * 2**stage for stage in range(len(self.depths))]

    @property
    def stage_heads(self) -> list[int]:
        return list(self.backbone_heads) or [width // HEAD_WIDTH for width in self.stage_widths]

    @property
    def levels(self) -> int:
        return len(self.depths) - 1 + self.extra_level

    @property
    def size_step_px(self) -> int:
        """An input's sides are multiples of this, so that every stage holds whole windows."""
        return self.window * PATCH_PX << (len(self.depths) - 1)


SIZES = {
    "compact": PGTConfig(),
    "paper": PGTConfig(
        embed_width=128,
        depths=(2, 2, 18, 2),
        window=12,
        prompts=64,
        extra_level=True,
        width=256,
        heads=8,
        ffn_width=1024,
        encoder_layers=3,
        decoder_layers=3,
        sampling_points=4,
        neighbours=32,
        proposal_stride=4,
        mixing_width=128,
        dropout=0.1,
    ),
}
