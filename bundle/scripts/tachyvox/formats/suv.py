"""Converts PET from Bq/ml to standardized uptake values by body weight, after QIBA's vendor-neutral method."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.formats.volume import Volume

DAY_SECONDS = 24 * 3600
MOST_LEAD_SECONDS = 3 * 3600  # of a series' time before its first slice
MOST_KILOGRAMS = 1000  # more are grams
LEAST_BECQUERELS = 1e4  # fewer are megabecquerels
MOST_HALF_LIVES = 6  # between the injection and the scan
GE_SCAN_TIME = 0x0009, 0x0D, "GEMS_PETD_01"

Moment = tuple[int, float]  # the day's number, or 0 without a date, and the seconds into that day


def in_suv(volume: Volume, paths: Sequence[Path], slice_of_frame: np.ndarray) -> Volume:
    """Returns the volume in g/ml. Where its headers do not allow that, it stays as it is, with a note."""
    import pydicom

    headers = [pydicom.dcmread(path, stop_before_pixels=True, force=True) for path in paths]
    try:
        earliest = min((_moment(one, "Acquisition") for one in headers if one.get("AcquisitionTime")), default=None)
        factors = np.array([_factor(header, earliest) for header in headers], np.float32)
    except ValueError as error:
        return replace(volume, notes=(f"{paths[0].parent} stays in Bq/ml, and is not converted to SUV: {error}.",))
    by_slice = factors[np.argsort(slice_of_frame)] if len(factors) == len(slice_of_frame) else factors[0]
    return replace(volume, voxels=np.multiply(volume.voxels, by_slice, dtype=np.float32))


def _factor(header: Any, earliest: Moment | None) -> float:
    """Returns the body's grams over the becquerels that were left at the time for which a slice's values stand."""
    drug = (header.get("RadiopharmaceuticalInformationSequence") or [{}])[0]
    weight, dose = _positive(header, "PatientWeight"), _positive(drug, "RadionuclideTotalDose")
    grams, becquerels = weight * (1 if weight > MOST_KILOGRAMS else 1e3), dose * (1e6 if dose < LEAST_BECQUERELS else 1)
    if header.get("DecayCorrection") == "ADMIN":
        return grams / becquerels
    half_life = _positive(drug, "RadionuclideHalfLife")
    return grams / becquerels * 2 ** (_seconds_after_injection(header, drug, earliest, half_life) / half_life)


def _seconds_after_injection(header: Any, drug: Any, earliest: Moment | None, half_life: float) -> float:
    correction = header.get("DecayCorrection")
    if correction not in ("START", "NONE"):
        raise ValueError("it does not say how it was corrected for decay")
    day, time = _start(header, earliest, half_life) if correction == "START" else _moment(header, "Acquisition")
    time += _mean_activity_seconds(header, half_life) if correction == "NONE" else 0
    stated = str(drug.get("RadiopharmaceuticalStartDateTime") or "")
    if not (injected := drug.get("RadiopharmaceuticalStartTime") or stated[8:14]):
        raise ValueError("it has no RadiopharmaceuticalStartTime")
    seconds = time - _seconds(injected)
    is_long_lived = half_life > DAY_SECONDS / 4  # else a day's difference is an anonymizer's, who shifted one date
    if is_long_lived and not (day and len(stated) >= 8):
        raise ValueError("its tracer lasts for days, and it has no date of the injection")
    if is_long_lived:
        seconds += (day - _day(stated)) * DAY_SECONDS
    else:
        seconds = (seconds + DAY_SECONDS / 24) % DAY_SECONDS - DAY_SECONDS / 24  # a dynamic scan begins just before
    is_placeholder = _seconds(injected) == 0 and not is_long_lived and seconds > 2 * half_life
    if is_placeholder or not -DAY_SECONDS / 24 <= seconds <= MOST_HALF_LIVES * half_life:
        raise ValueError("its times of the injection and of the scan do not fit each other")
    return seconds


def _start(header: Any, earliest: Moment | None, half_life: float) -> Moment:
    """Returns the scan's start: the series' time, unless that is of a later reconstruction."""
    if earliest is None:
        return _moment(header, "Series")
    # By the time of day, as anonymizers may shift one date and not the other.
    if (
        header.get("SeriesTime")
        and (lead := (earliest[1] - _seconds(header.SeriesTime)) % DAY_SECONDS) < MOST_LEAD_SECONDS
    ):
        return earliest[0], earliest[1] - lead
    group, element, creator = GE_SCAN_TIME
    if creator in header.private_creators(group) and element in (block := header.private_block(group, creator)):
        stated = block[element].value
        text = stated.decode() if isinstance(stated, bytes) else str(stated)
        return _day(text), _seconds(text[8:14])
    if header.get("FrameReferenceTime") and header.get("ActualFrameDuration"):
        day, time = _moment(header, "Acquisition")
        return day, time + _mean_activity_seconds(header, half_life) - header.FrameReferenceTime / 1e3
    return earliest


def _mean_activity_seconds(header: Any, half_life: float) -> float:
    """Returns how long after a frame's start the decaying activity equals its mean over the frame."""
    rate = math.log(2) / half_life
    decay = rate * _positive(header, "ActualFrameDuration") / 1e3
    return math.log(decay / -math.expm1(-decay)) / rate


def _moment(header: Any, event: str) -> Moment:
    if not (time := header.get(f"{event}Time")):
        raise ValueError(f"it has no {event}Time")
    date = header.get(f"{event}Date") or header.get("SeriesDate") or header.get("AcquisitionDate")
    return _day(date) if date else 0, _seconds(time)


def _day(text: Any) -> int:
    return datetime.strptime(str(text)[:8], "%Y%m%d").toordinal()


def _seconds(text: Any) -> float:
    digits = str(text).replace(":", "").strip()
    return 3600 * int(digits[:2]) + 60 * int(digits[2:4] or 0) + float(digits[4:] or 0)


def _positive(holder: Any, name: str) -> float:
    if not 0 < (value := float(holder.get(name) or 0)) < math.inf:
        raise ValueError(f"it has no {name}")
    return value
