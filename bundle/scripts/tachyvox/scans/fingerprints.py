"""Names an image by its content."""

import numpy as np
from isal import isal_zlib

from tachyvox.case import Case
from tachyvox.data.stamps import content_digest
from tachyvox.draws import digest
from tachyvox.scans.reading import Scan


def image_fingerprint(case: Case, scan: Scan) -> str:
    """Of the voxels. A picture that was shrunk has lost some of those, so its files' bytes stand for it."""
    return content_digest(case) if scan.is_shrunk else digest(scan.image)


def value_fingerprint(scan: Scan) -> str:
    """Of the voxels as single precision, so that a copy in another type of number shares it."""
    planes = (plane.astype(np.float32) for channel in scan.image for plane in channel)
    return "" if scan.is_shrunk else digest(scan.image.shape, [isal_zlib.crc32(plane.data) for plane in planes])
