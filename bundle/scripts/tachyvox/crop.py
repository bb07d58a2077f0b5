"""Crops the centre of the last two axes, as fastMRI does, for arrays and tensors alike."""

from typing import Any, TypeVar

SSIM_WINDOW = 7  # so also the smallest crop that can be scored

Images = TypeVar("Images", bound=Any)


def centre_crop(images: Images, shape: tuple[int, int]) -> Images:
    """Returns a view of the middle `shape`. Where an odd number of pixels must go, the extra one goes at the end."""
    top, left = (images.shape[-2] - shape[0]) // 2, (images.shape[-1] - shape[1]) // 2
    if top < 0 or left < 0:
        raise ValueError(f"Cannot crop {tuple(images.shape[-2:])} to {tuple(shape)}.")
    return images[..., top : top + shape[0], left : left + shape[1]]


def square_crop(images: Images) -> Images:
    """Returns the largest centred square, which is the part of a reconstruction that is scored."""
    side = min(images.shape[-2:])
    return centre_crop(images, (side, side))
