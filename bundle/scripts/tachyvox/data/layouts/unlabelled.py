"""Any folder of images, or one file: what inference takes when no layout is recognised."""

import logging
from pathlib import Path

from tachyvox.case import Collection, Query
from tachyvox.data.layouts.bids.tree import NEVER_INPUT
from tachyvox.data.layouts.channels import unlabelled_cases
from tachyvox.errors import UserError, listing
from tachyvox.formats.listing import find_images

logger = logging.getLogger(__name__)


def read(root: Path, query: Query) -> Collection:
    found = find_images(root)
    images = {name: source for name, source in found.items() if NEVER_INPUT.isdisjoint(name.split("/")[:-1])}
    if skipped := sorted(found.keys() - images.keys()):
        logger.warning(listing(f"Left out of {root}, as they lie in derivatives/ or sourcedata/:", skipped))
    if not images:
        raise UserError(f"Found no images in {root}. Looked for NIfTI, DICOM, NRRD, MetaImage and pictures.")
    return Collection("images", "segmentation", (root,), tuple(unlabelled_cases(images, query.channels or 1)))
