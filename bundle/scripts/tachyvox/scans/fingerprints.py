"""Names an image by its content."""

from tachyvox.case import Case
from tachyvox.data.stamps import content_digest
from tachyvox.draws import digest
from tachyvox.scans.reading import Scan


def image_fingerprint(case: Case, scan: Scan) -> str:
    """Of the voxels. A picture that was shrunk has lost some of those, so its files' bytes stand for it."""
    return content_digest(case) if scan.is_shrunk else digest(scan.image)
