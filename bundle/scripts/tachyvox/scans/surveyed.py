"""Takes up the scans that the survey left decoded, so that a source is read once."""

from tachyvox.data.entries import Item
from tachyvox.data.stamps import require_unchanged
from tachyvox.data.store import Store
from tachyvox.scans.pictures import shrunk_shape
from tachyvox.scans.reading import Scan, read_scan


def surveyed_scan(item: Item, store: Store | None, long_side: int | None) -> Scan:
    """As `read_scan` gives it, with the labels at the image's size. One left at another scale is read again."""
    decoded = store and store.load("decoded", item.findings.fingerprint)
    if decoded and "shape" in decoded.meta:
        scan = Scan.from_entry(decoded)
        if scan.image.shape[1:] == shrunk_shape(scan.shape, long_side if scan.picture else None):
            return scan
    scan = read_scan(item.case, long_side)
    require_unchanged(item.case, item.findings.stamp)
    return scan.with_labels_shrunk()
