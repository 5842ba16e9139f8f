"""Deciding a slide's pixel size. A wrong one gives plausible, wrong nuclei."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from pathcli.errors import InputError, UsageError
from pathcli.slides.slide import Slide

FINEST_MPP, COARSEST_MPP = 0.1, 1.1
PRINT_MPP = 10.0  # 2,540 dpi: anything coarser is a screen's or a printer's resolution
AGREEMENT = 0.1  # scanners' "40x" spans 0.23 to 0.27 µm/px


class PixelSize(NamedTuple):
    x: float
    y: float
    source: Literal["flag", "file", "estimate"]
    doubt: tuple[float, ...] = ()  # an estimate may be off by as much as these factors

    @property
    def is_known(self) -> bool:
        return self.source != "estimate"

    @property
    def mpp(self) -> float:
        return self.x if self.x == self.y else math.sqrt(self.x * self.y)


def check_mpp(mpp: float | None) -> None:
    if mpp is not None and not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise UsageError(
            f"--mpp {mpp:g} is outside {FINEST_MPP} to {COARSEST_MPP} µm per pixel, where nuclei "
            "can be found (40x is about 0.25, 20x about 0.5)"
        )


def pixel_size(
    slide: Slide,
    mpp: float | None,
    *,
    in_batch: bool = False,
    estimate: Callable[[Slide], PixelSize] | None = None,
) -> PixelSize:
    """`mpp` wins, except that in a batch it may not contradict the file. `estimate` comes last."""
    check_mpp(mpp)
    stated = slide.stated_mpp
    believable = stated is not None and all(0 < value < PRINT_MPP for value in stated)
    own = PixelSize(*stated, "file") if stated and believable else None
    if mpp is not None:
        if in_batch and own and not math.isclose(own.mpp, mpp, rel_tol=AGREEMENT):
            raise InputError(
                f"{slide.path} records {own.mpp:.4g} µm/px, not --mpp {mpp:g}; "
                "drop the flag, which overrules a file only when it is the one input"
            )
        return PixelSize(mpp, mpp, "flag")
    if own is None and estimate:
        return estimate(slide)
    if own is None:
        but = ", only a screen or print resolution" if stated else ""
        raise InputError(
            f"{slide.path} records no pixel size{but}; "
            "give it with --mpp (40x is about 0.25, 20x about 0.5)"
        )
    if min(own.x, own.y) < FINEST_MPP or max(own.x, own.y) > COARSEST_MPP:
        raise InputError(
            f"{slide.path} is at {own.mpp:.3g} µm/px, too {'coarse' if own.mpp > 0.5 else 'fine'}: "
            f"pathcli works from {FINEST_MPP} to {COARSEST_MPP}; if the file is wrong, give --mpp"
        )
    return own
