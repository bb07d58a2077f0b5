"""Chooses how a segmentation's channels are normalized, and whether the air around a CT is cropped."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tachyvox.case import DatasetInfo
from tachyvox.errors import UserError
from tachyvox.planning.channels import choose_channels, compressed
from tachyvox.scans.normalization import Channel
from tachyvox.tasks.segmentation.fingerprint import SegmentationStats
from tachyvox.tasks.segmentation.labels import Labels
from tachyvox.tasks.segmentation.plan import SegmentationPlan

AIR_HU, LEAST_AIR_SHARE = -500.0, 0.15


def have_air(scans: Sequence[SegmentationStats]) -> bool:
    """Tells whole scans from crops that lie within the body."""
    return bool(np.median([scan.air_share for scan in scans]) > LEAST_AIR_SHARE)


def plan_channels(info: DatasetInfo, scans: Sequence[SegmentationStats], dimensions: int) -> tuple[Channel, ...]:
    """Volumes with air in them get no z-score, which changes with the field of view. CT is cropped to the body."""
    channels = compressed(choose_channels(info, scans), scans)
    if dimensions == 2 or not have_air(scans) or any(channel.is_ct for channel in channels):
        return channels
    chosen = [one for one in channels if "zscore" in one.normalization and one.name.lower() != "zscore"]
    return tuple(replace(one, normalization="magnitude") if one in chosen else one for one in channels)


def channels_to_fine_tune(base: SegmentationPlan, own: tuple[Channel, ...], labels: Labels) -> tuple[Channel, ...]:
    """The model's own, unless they were chosen for other tissue: a liver's CT window shows nothing of a lung."""
    before, now = ([channel.name for channel in channels] for channels in (base.channels, own))
    if before != now and sorted(before) == sorted(now):
        raise UserError(f"The model takes the channels {before}, but the data has them in the order {now}.")
    if len(before) != len(now):
        return base.channels  # pictures are converted, and other data is refused with its cases named
    kinds = [[channel.is_ct for channel in channels] for channels in (base.channels, own)]
    if kinds[0] != kinds[1]:
        return own
    if base.labels.classes == labels.classes:
        return base.channels
    pairs = zip(base.channels, own, strict=True)
    return tuple(new if new.is_ct else replace(old, name=new.name) for old, new in pairs)


def air_below_hu(channels: Sequence[Channel]) -> float | None:
    """Returns AIR_HU, unless there is no CT or some of the labelled tissue is as thin as that."""
    ct = [channel for channel in channels if channel.is_ct]
    return AIR_HU if ct and ct[0].clip[0] > AIR_HU else None
