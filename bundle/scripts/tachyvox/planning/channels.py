"""Chooses how each channel is normalized."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tachyvox.case import CaseStats, DatasetInfo
from tachyvox.errors import UserError, counted, listing
from tachyvox.meanings import are_alike, says_nothing
from tachyvox.scans.normalization import Channel

AIR_HU = (-3100, -900)  # scanners pad with down to -3024
LEAST_WINDOW_HU, WIDE_WINDOW_HU = 200, 1000
LEAST_FAT_HU = -30  # a CT has darker voxels, unless it is a crop within an organ
BELOW_AIR_HU = -1200
MOSTLY = 0.6
OFFSET_HU, USUAL_SPREAD_HU = 1012, 100  # stored values lie 1,000 or 1,024 above
MASKED_BELOW_SHARE = 0.75
IMAGENET = (("red", 0.485, 0.229), ("green", 0.456, 0.224), ("blue", 0.406, 0.225))  # mean and deviation, of white


@dataclass(frozen=True, kw_only=True)
class ImageStats(CaseStats):
    """What the fingerprint holds of an image's intensities."""

    picture: bool
    filled_share: float  # of the whole scan that lies within its border of zeros
    ranges: tuple[tuple[float, ...], ...]  # each channel's lowest and highest
    intensities: tuple[tuple[float, ...], ...]  # a sample of the tissue that matters, for each channel

    @property
    def channels(self) -> int:
        return len(self.ranges)


def are_colour_pictures(scans: Sequence[ImageStats]) -> bool:
    """Returns whether the scans are pictures, and at least half of them have colour."""
    return scans[0].picture and 2 * sum(scan.channels == 3 for scan in scans) >= len(scans)


def require_channels(expected: int, stats: Mapping[str, ImageStats]) -> None:
    """Refuses the cases with another number of channels. Grey and colour pictures can stand for each other."""
    differing = {name: scan for name, scan in stats.items() if scan.channels != expected}
    odd = [name for name, scan in differing.items() if not (scan.picture and {scan.channels, expected} == {1, 3})]
    if odd:
        heading = f"The plan takes {counted(expected, 'channel')}, but these cases have other numbers:"
        raise UserError(listing(heading, (f"{name}: {stats[name].channels}" for name in odd)))


def refuse_other_units(info: DatasetInfo, stats: Mapping[str, ImageStats]) -> None:
    """Refuses the scans among CT that are not in Hounsfield units: all share one window."""
    odd: dict[str, str] = {}
    for index, channel in enumerate(choose_channels(info, list(stats.values()))):
        scans = {name: one for name, one in stats.items() if channel.is_ct and index < one.channels}
        lows = {name: one.ranges[index][0] for name, one in scans.items() if np.ptp(one.ranges[index])}
        levels = {name: np.median(one.intensities[index]) for name, one in scans.items() if one.intensities[index]}
        with_air = [name for name, low in lows.items() if low <= AIR_HU[1]]
        known = np.array([float(levels[name]) for name in with_air if name in levels] or [np.nan])
        usual, spread = np.median(known), np.median(np.abs(known - np.median(known)))
        for name, low in lows.items():
            above = levels.get(name, usual) - usual
            is_offset = abs(above - OFFSET_HU) < USUAL_SPREAD_HU / 2  # which padding may hide from the lowest value
            is_scaled = low < AIR_HU[0] and abs(above) > 2 * USUAL_SPREAD_HU
            if low >= LEAST_FAT_HU and (len(with_air) > MOSTLY * len(lows) or above > OFFSET_HU / 2):
                odd[name] = f"its lowest value is {low:.4g}"
            elif above + usual < BELOW_AIR_HU or (spread < USUAL_SPREAD_HU and (is_offset or is_scaled)):
                odd[name] = f"its tissue lies at {above + usual:.4g}, and that of the others at {usual:.4g}"
    if odd:
        heading = "These scans are not in Hounsfield units, as the others are. Apply their rescale slope and intercept:"
        raise UserError(listing(heading, (f"{name}: {why}" for name, why in sorted(odd.items()))))


def require_same_channels(channels: Sequence[Channel], info: DatasetInfo) -> None:
    """Refuses a dataset that names the model's channels in another order, or names others. A lone one may differ."""
    taken, given = [channel.name for channel in channels], info.channels
    if len(taken) != len(given) or len(taken) == 1:
        return
    for own, other in zip(taken, given, strict=True):
        short, long = sorted((own.lower(), other.lower()), key=len)
        is_elsewhere = any(are_alike(other, name) for name in taken) or any(are_alike(own, name) for name in given)
        is_abbreviated = long.startswith(short) and (len(short) == 1 or long == f"{short}w")  # R for red, T1 for T1w
        is_same = are_alike(own, other) or (is_abbreviated and not is_elsewhere)
        if not (is_same or says_nothing(own) or says_nothing(other)):
            raise UserError(
                f"The model takes the channels {', '.join(taken)}, but the data has {', '.join(given)}. Put them in "
                "the model's order; if they differ only in name, rename them in dataset.json."
            )


def true_colours() -> tuple[Channel, ...]:
    """Returns RGB channels that scale all pictures alike, as ImageNet's networks expect: colours keep their meaning."""
    return tuple(Channel(name, "colour", mean=mean, deviation=deviation) for name, mean, deviation in IMAGENET)


def choose_channels(info: DatasetInfo, scans: Sequence[ImageStats]) -> tuple[Channel, ...]:
    """Returns each input channel's name and normalization."""
    counts = Counter(scan.channels for scan in scans)
    commonest = max(counts, key=lambda count: (counts[count], count))
    names = info.channels
    if not names or (scans[0].picture and (len(names) < commonest or (len(names), commonest) == (3, 1))):
        names = tuple("image" if commonest == 1 else f"image {index}" for index in range(commonest))
    whole = [scan for scan in scans if scan.channels == len(names)] or scans
    return tuple(_channel(name, index, whole, is_named=names is info.channels) for index, name in enumerate(names))


def compressed(channels: Sequence[Channel], scans: Sequence[ImageStats]) -> tuple[Channel, ...]:
    """Bends wide CT windows about their typical tissue, whose contrast would be lost beside that of bone or air."""

    def bent(index: int, channel: Channel) -> Channel:
        if not (channel.is_ct and np.ptp(channel.clip) > WIDE_WINDOW_HU):
            return channel
        labelled = [value for scan in scans if scan.channels == len(channels) for value in scan.intensities[index]]
        low, middle, high = np.percentile(labelled, [25, 50, 75]).round(1).tolist()
        scale = round(max((high - low) / 2, LEAST_WINDOW_HU / 2), 1)
        return replace(channel, normalization="ct_asinh", mean=middle, deviation=scale)

    return tuple(bent(index, channel) for index, channel in enumerate(channels))


def _channel(name: str, index: int, scans: Sequence[ImageStats], is_named: bool) -> Channel:
    """Chooses one normalization, honouring nnU-Net's special names. An unnamed channel is CT if it shows air in HU."""
    scans = [scan for scan in scans if index < scan.channels]
    if name.lower() == "nonorm":
        return Channel(name, "none")
    if name.lower() in ("rescale_to_0_1", "rgb_to_0_1"):
        return Channel(name, "rescale")
    labelled = np.array([value for scan in scans for value in scan.intensities[index]])
    if len(labelled) and (name.lower() == "ct" or (not is_named and _looks_like_ct(scans, index))):
        return _ct_channel(name if is_named else "CT", labelled)
    masked = scans and np.median([scan.filled_share for scan in scans]) < MASKED_BELOW_SHARE
    return Channel(name, "zscore_nonzero" if masked else "zscore")


def _looks_like_ct(scans: Sequence[ImageStats], index: int) -> bool:
    low, high = np.median([scan.ranges[index] for scan in scans], axis=0)
    return bool(AIR_HU[0] <= low <= AIR_HU[1] and 100 < high < 35000)


def _ct_channel(name: str, labelled: np.ndarray) -> Channel:
    """Returns a CT window around the labelled tissue, wide enough to show its surroundings even if it is uniform."""
    low, high = np.percentile(labelled, [0.5, 99.5])
    margin = max(0, LEAST_WINDOW_HU - (high - low)) / 2
    low, high = low - margin, high + margin
    deviation = max(labelled.std(), (high - low) / 6)
    window = round(float(low), 1), round(float(high), 1)
    return Channel(name, "ct", window, *np.round([labelled.mean(), deviation], 1).tolist())
