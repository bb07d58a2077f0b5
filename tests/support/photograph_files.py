"""Generated photographs of lesions, with their masks."""

import numpy as np
from PIL import Image

SHAPE = (760, 1100)


def lesion(seed, shape=SHAPE):
    rng = np.random.default_rng(seed)
    y, x = np.ix_(*(np.arange(size) / size for size in shape))
    return np.hypot((y - rng.uniform(0.35, 0.65)) / 0.28, (x - rng.uniform(0.3, 0.7)) / rng.uniform(0.12, 0.22)) < 1


def write_photographs(root, masks, orientation=1):
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    for index, mask in enumerate(masks):
        picture = Image.fromarray(np.array([[220, 170, 150 - index], [110, 70, 50]], np.uint8)[mask.view(np.uint8)])
        stored = picture.rotate(90, expand=True) if orientation == 6 else picture
        stored.save(root / "images" / f"{index}.jpg", exif=exif)
        Image.fromarray(mask * np.uint8(255)).save(root / "masks" / f"{index}_segmentation.png", compress_level=1)
    return root
