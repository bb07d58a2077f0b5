"""TIFF stacks as microscopes' tools save them."""

import numpy as np
from PIL import Image

from picture_files import saved

PAGES = np.random.default_rng(0).integers(0, 2**16, (6, 4, 5), np.uint16)


def stack(path, pages, description="", **options):
    first, *rest = map(Image.fromarray, pages)
    return saved(first, path, save_all=True, append_images=rest, description=description.encode(), **options)


IMAGEJ = "ImageJ=1.54f\nimages=6\n{}\nunit=\\u00B5m\nspacing=2\n"
