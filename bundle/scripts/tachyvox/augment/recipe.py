"""Says how often, and how strongly, training patches are changed."""

from dataclasses import dataclass, fields, replace
from typing import Any

from tachyvox.errors import UserError

Range = tuple[float, float]


@dataclass(frozen=True)
class Augmentation:
    """The probability per sample of each change, and the range that it is drawn from uniformly. Axes count from 0."""

    rotation_probability: float = 0.2
    rotation_degrees: tuple[float, ...] = (30.0, 30.0, 30.0)  # at most, either way, about each axis; one value in 2D
    scale_probability: float = 0.2
    scale_range: Range = (0.7, 1.4)  # of the field of view: above 1, things look smaller
    mirror_probability: float = 0.5  # per axis
    mirror_axes: tuple[int, ...] = ()
    truncation_probability: float = 0.0  # that the scan seems to end within the patch; for segmentation
    flat_axes: tuple[int, ...] = ()  # coarse axes, which are never scaled, blurred or downsampled
    noise_probability: float = 0.1
    noise_range: Range = (0.0, 0.1)  # standard deviation
    blur_probability: float = 0.2  # and then half of the channels
    blur_range: Range = (0.5, 1.0)  # standard deviation in voxels
    brightness_probability: float = 0.15
    brightness_range: Range = (0.75, 1.25)
    contrast_probability: float = 0.15
    contrast_range: Range = (0.75, 1.25)
    low_resolution_probability: float = 0.25  # and then half of the channels
    low_resolution_range: Range = (0.5, 1.0)
    inverted_gamma_probability: float = 0.1
    gamma_probability: float = 0.3
    gamma_range: Range = (0.7, 1.5)
    colour_probability: float = 0.0  # for three channels that are red, green and blue
    colour_range: Range = (0.2, 0.5)  # the most by which hue (in radians), saturation, contrast and brightness change

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, list):  # as YAML gives it
                value = tuple(value)
                object.__setattr__(self, field.name, value)
            if expected := self._unmet(field.name, value):
                raise UserError(f"The augmentation's {field.name} must be {expected}, not {value!r}.")

    def scaled(self, strength: float) -> "Augmentation":
        """Returns a copy with every probability multiplied by `strength`; 0 switches everything off."""
        names = [field.name for field in fields(self) if field.name.endswith("_probability")]
        changed: dict[str, Any] = {name: min(getattr(self, name) * strength, 1.0) for name in names}
        # Beyond one half, mirroring more often gives less variety.
        changed["mirror_probability"] = min(changed["mirror_probability"], max(self.mirror_probability, 0.5))
        return replace(self, **changed)

    def check_dimensions(self, dimensions: int) -> None:
        """Refuses angles or axes that do not fit patches with so many dimensions."""
        angles = 3 if dimensions == 3 else 1
        if len(self.rotation_degrees) != angles:
            raise UserError(f"The augmentation's rotation_degrees must list {angles} for {dimensions}D patches.")
        for name in ("mirror_axes", "flat_axes"):
            if any(axis >= dimensions for axis in getattr(self, name)):
                raise UserError(f"The augmentation's {name} must be below {dimensions} for {dimensions}D patches.")

    @staticmethod
    def _unmet(name: str, value: Any) -> str | None:
        """Returns what a field must be, if its value is not that."""
        if name.endswith("_probability"):
            return None if _is_amount(value) and value <= 1 else "a number from 0 to 1"
        if not (isinstance(value, tuple) and all(map(_is_amount, value))):
            return "a list of numbers, none negative"
        if name.endswith("_axes") and not all(isinstance(axis, int) for axis in value):
            return "a list of whole numbers"
        if name.endswith("_range") and (len(value) != 2 or value[0] > value[1]):
            return "[lowest, highest]"
        if name in ("scale_range", "gamma_range", "low_resolution_range") and value[0] == 0:
            return "above 0"
        return None


def for_whole_pictures(turnable: bool, colour: bool) -> Augmentation:
    """Returns the augmentation for whole pictures. Each is one sample, not many patches, so nearly all are changed.

    `turnable` pictures have no up and no left, as dermoscopy and microscopy have none.
    """
    return Augmentation(
        rotation_probability=0.8,
        rotation_degrees=(180 if turnable else 12,),
        scale_probability=0.8,
        scale_range=(0.65, 1.35) if turnable else (0.85, 1.15),
        mirror_axes=(0, 1) if turnable else (),
        low_resolution_probability=0.0,
        **(_COLOUR_INSTEAD if colour else {}),
    )


_COLOUR_INSTEAD: dict[str, Any] = {  # of the changes that treat each channel by itself
    "colour_probability": 0.9,
    **{f"{name}_probability": 0.0 for name in ("blur", "brightness", "contrast", "inverted_gamma", "gamma")},
}


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < float("inf")
