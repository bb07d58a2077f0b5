"""Units of length, as headers spell them."""

MM_PER_UNIT = {
    **dict.fromkeys(("m", "meter", "metre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("um", "µm", "μm", "\\u00b5m", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
}


def mm_per(unit: str) -> float:
    """Anything else, such as "pixel", counts as a millimetre."""
    return MM_PER_UNIT.get(unit.strip().lower().removesuffix("s"), 1.0)
