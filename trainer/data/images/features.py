"""What is fitted to pictures."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.data.drift import Profile
from trainer.data.saved import Saved
from trainer.schema.data.images import MAX_SIDE
from trainer.signature import ImageInputs

Range = tuple[float, float]


class Levels(Saved):
    """The values that are black and white in pictures of more than 8 bits."""

    integers: Range = (0.0, 65_535.0)
    floats: Range = (0.0, 1.0)

    @model_validator(mode="after")
    def _rising(self) -> Self:
        if any(black >= white for black, white in (self.integers, self.floats)):
            raise ValueError("black must be less than white")
        return self

    def of(self, depth: str) -> Range:
        return self.floats if depth == "floats" else self.integers


WHOLE_RANGES = Levels()


class ImagesFeatures(Saved):
    type: Literal["images"] = "images"
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    mean: list[float]
    deviation: list[Annotated[float, Field(gt=0)]]
    crop: int = 0
    flip: bool = False
    column: str | None = None
    """Of the paths, if the pictures were listed in a table."""
    levels: Levels | None = None
    """None reads as format 1 did: over the whole ranges, and a transparent grey in 8 bits only."""
    peaks: Profile | None = None
    """Of the training pictures' brightest pixels."""

    @model_validator(mode="after")
    def _grey_or_colour(self) -> Self:
        if (len(self.mean), len(self.deviation)) not in ((1, 1), (3, 3)):
            raise ValueError("there must be a mean and a deviation for 1 or 3 channels")
        return self

    @property
    def inputs(self) -> ImageInputs:
        shape = (len(self.mean), self.height, self.width)
        return ImageInputs(shape, tuple(self.mean), tuple(self.deviation), self.crop, self.flip)

    def describe(self) -> list[str]:
        facts = [
            "grey" if len(self.mean) == 1 else "colour",
            f"{self.height} high × {self.width} wide",
        ]
        for depth in ("integers", "floats"):
            if self.levels and self.levels.of(depth) != WHOLE_RANGES.of(depth):
                black, white = self.levels.of(depth)
                facts.append(f"{depth} from {black:g} (black) to {white:g} (white)")
        if self.crop:
            facts.append(f"shifted by up to {self.crop}")
        if self.flip:
            facts.append("mirrored at random")
        return [f"pictures: {', '.join(facts)}"]
