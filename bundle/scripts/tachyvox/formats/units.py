"""Units of length, as headers spell them."""

import html
import re
import unicodedata

MM_PER_UNIT = {
    **dict.fromkeys(("m", "meter"), 1e3),
    **dict.fromkeys(("dm", "decimeter"), 100.0),
    **dict.fromkeys(("in", "inch", "inche"), 25.4),
    **dict.fromkeys(("cm", "centimeter"), 10.0),
    **dict.fromkeys(("mm", "millimeter"), 1.0),
    **dict.fromkeys(("um", "mum", "micron", "micrometer"), 1e-3),
    **dict.fromkeys(("nm", "nanometer"), 1e-6),
    **dict.fromkeys(("a", "å", "angstrom", "ångström"), 1e-7),
    **dict.fromkeys(("pm", "picometer"), 1e-9),
}
NO_UNITS = ("", "?", "pixel", "px", "voxel", "unit", "none", "unknown", "referenceframe")
# The micro sign: itself, escaped, decoded in the wrong code page, or lost in decoding.
MICRO = re.compile(r"^(â?μ|î1⁄4|\\u00b5|\\u03bc|\\xb5|\\mu|\ufffd+|\?+)(?=m)")


def mm_per(unit: str) -> float | None:
    """Returns None where the header names no length, as with "pixel". Raises ValueError for an unknown unit."""
    spelt = unicodedata.normalize("NFKC", html.unescape(unit)).lower().replace(" ", "").replace("metre", "meter")
    spelt = MICRO.sub("u", spelt).removesuffix("s")
    if spelt not in MM_PER_UNIT and spelt not in NO_UNITS:
        raise ValueError(f"its unit of length, '{unit[:20]}', is unknown; save it with mm, um or nm")
    return MM_PER_UNIT.get(spelt)
