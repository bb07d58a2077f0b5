"""Looks into a cache's folder."""

ROOM_FOR_THREE_CASES_GB = 3.5 * (20 * 18 * 16 * 3 + 48_000) / 1e9


def entries(folder, kind="prepared"):
    return sorted((folder / kind).rglob("*.tachyvox"))
