"""Turns polygons into pixels, and pixels into polygons. Points are (row, column), and whole at a pixel's centre."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

ON_CENTRE = 0.01  # pixels; files round their coordinates
REACH = 0.45  # from a border pixel's centre. Under a half, so that readers who round a point stay within the mask.
STEPS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])  # up, right, down, left: clockwise


def filled(polygons: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Returns the pixels whose centre is inside an odd number of the polygons, or on one. All lie within `shape`.

    So a polygon within another is a hole, and one within that an island.
    """
    starts, ends = (np.concatenate(each) for each in (polygons, [np.roll(one, -1, axis=0) for one in polygons]))
    starts, ends = (np.where(abs(one - one.round()) < ON_CENTRE, one.round(), one) for one in (starts, ends))
    rows, columns = _crossings(starts, ends)
    counts = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.add.at(counts, (rows, np.ceil(columns).astype(int)), 1)
    mask = (counts.cumsum(axis=1, dtype=np.uint8)[:, :-1] & 1).view(bool)
    # Some tools draw through the centres of the border pixels.
    points = np.concatenate(
        [starts, np.transpose([rows, columns]), np.transpose(_crossings(starts[:, ::-1], ends[:, ::-1]))[:, ::-1]]
    )
    mask[tuple(points[(abs(points - points.round()) < ON_CENTRE).all(axis=1)].round().astype(int).T)] = True
    return mask


def _crossings(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row and the column of each place where an edge meets a row of centres, but for its lower end."""
    first, last = (np.ceil(end(starts[:, 0], ends[:, 0])).astype(int) for end in (np.minimum, np.maximum))
    edges, rows = _ranges(first, last)
    (top, left), (down, right) = starts[edges].T, (ends - starts)[edges].T
    return rows, left + (rows - top) * right / down


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns all numbers of many ranges, after the index of the range that each is from."""
    lengths = stops - starts
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) + (starts - lengths.cumsum() + lengths)[owners]


def outlines(mask: np.ndarray) -> list[np.ndarray]:
    """Returns a polygon around each part of a mask, from which `filled` gives the mask again.

    A narrow channel joins each hole to the outline. That is DICOM's keyhole, which even a reader that would fill a
    separate inner polygon gets right.
    """
    mask = np.pad(mask, 1)
    linked = np.stack([mask & np.roll(mask, -step, (0, 1)) for step in STEPS])  # to the neighbour in each direction
    _cut_channels(mask, linked)
    is_border = mask & ~linked
    sides = np.flatnonzero(is_border)
    facing, *place = np.unravel_index(sides, is_border.shape)
    pixels, onward = np.transpose(place), (facing + 1) % 4
    ahead = pixels + STEPS[onward]
    turns_in, turns_out = ~linked[(onward, *place)], linked[(facing, *ahead.T)]
    next_facing = np.where(turns_in, onward, np.where(turns_out, (facing - 1) % 4, facing))
    next_pixels = np.where(turns_in[:, None], pixels, ahead + turns_out[:, None] * STEPS[facing])
    following = np.searchsorted(sides, np.ravel_multi_index((next_facing, *next_pixels.T), is_border.shape))
    points = pixels - 1 + REACH * STEPS[facing]
    return [_corners(points[loop]) for loop in _loops(following.tolist())]


def _cut_channels(mask: np.ndarray, linked: np.ndarray) -> None:
    """Parts two columns of pixels, from the top of each hole up to the next gap or to the outside."""
    gaps, _ = ndimage.label(~mask, np.ones((3, 3)))
    for number, (rows, _) in enumerate(ndimage.find_objects(gaps)[1:], 2):  # the first is the outside
        row, column = rows.start - 1, int(np.argmax(gaps[rows.start] == number))
        while mask[row, column - 1] and mask[row, column]:
            linked[1, row, column - 1] = linked[3, row, column] = False
            row -= 1


def _loops(following: list[int]) -> list[list[int]]:
    loops = []
    for index in range(len(following)):
        loop = []
        while following[index] >= 0:
            loop.append(index)
            following[index], index = -1, following[index]
        loops += [loop] if loop else []
    return loops


def _corners(points: np.ndarray) -> np.ndarray:
    before, after = points - np.roll(points, 1, axis=0), np.roll(points, -1, axis=0) - points
    return points[abs(before[:, 0] * after[:, 1] - before[:, 1] * after[:, 0]) > 1e-6]
