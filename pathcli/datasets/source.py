"""A labelled set, as a recipe or the options name it."""

from pydantic import BaseModel, Field, PositiveFloat

from pathcli.slides.pixel_size import COARSEST_MPP, FINEST_MPP


class Section(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A misspelt key is an error."""


class Source(Section, frozen=True):
    path: str
    mpp: float | None = Field(default=None, ge=FINEST_MPP, le=COARSEST_MPP)
    weight: PositiveFloat | None = None  # its share of the crops
    rename: dict[str, str] = Field(default_factory=dict)
    type_names: list[str] = Field(default_factory=list)
    validates: bool = True  # whether its val split helps to choose the threshold
