"""Whether pictures are seen whole at a low resolution, or in patches at their own; and in what frame if whole."""

from collections.abc import Sequence

import numpy as np

from tachyvox.errors import UserError
from tachyvox.planning.brief import Brief
from tachyvox.settings import Framing
from tachyvox.tasks.segmentation.findings import ScanFindings
from tachyvox.tasks.segmentation.recipe import Recipe

# Of the long side. Skin lesions and lungs are about 0.2 thick, ribs 0.03, and cells, axons and vessels under 0.02.
THICK_SHARE = 0.035
PIXELS_ACROSS_THINNEST = 8


def choose_framing(brief: Brief, base: Recipe | None, most_pixels: float) -> Framing:
    """Whole, if the pictures are larger than a patch and their thinnest class is still thick."""
    scans, settings = list(brief.train.values()), brief.settings
    if settings.framing == "whole" and not scans[0].picture:
        raise UserError("framing: whole is for 2D pictures, not for volumes.")
    if settings.framing == "whole" and settings.spacing:
        raise UserError("spacing is for framing: patches. For whole pictures, patch_size sets the resolution.")
    if base or settings.framing:
        return base.framing if base else settings.framing or "patches"
    if not scans[0].picture or settings.spacing or np.median([np.prod(scan.shape) for scan in scans]) <= most_pixels:
        return "patches"
    return "whole" if thinnest_share(scans) >= THICK_SHARE else "patches"


def thinnest_share(scans: Sequence[ScanFindings]) -> float:
    shares = [scan.thinnest_share for scan in scans if scan.structures]
    return float(np.median(shares)) if shares else 0.0


def frame(scans: Sequence[ScanFindings], pixels: float) -> list[float]:
    """Of the usual proportions. It grows, up to twice, until the thinnest class is clear; never past the pictures."""
    extent = np.median([np.multiply(scan.shape, scan.spacing_mm)[:2] for scan in scans], axis=0)
    shape = extent * np.sqrt(pixels / extent.prod())
    growth = np.clip(PIXELS_ACROSS_THINNEST / (max(thinnest_share(scans), 1e-6) * shape.max()), 1, 2)
    longest = np.median([max(scan.shape) for scan in scans])
    return (shape * min(growth, longest / shape.max())).tolist()
