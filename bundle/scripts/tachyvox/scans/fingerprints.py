"""Names an image by its content."""

from tachyvox.case import Case
from tachyvox.draws import digest, file_digest
from tachyvox.formats.images import source_files
from tachyvox.scans.reading import Scan


def image_fingerprint(case: Case, scan: Scan) -> str:
    """Of the voxels. A picture that was shrunk has lost some of those, so its files' bytes stand for it."""
    if not scan.is_shrunk:
        return digest(scan.image)
    return digest([file_digest(path) for source in case.images for path in source_files(source)])
