"""Reads and writes files with one of ITK's readers, named as ITK names it: "Nrrd", "Meta" or "GDCM"."""

import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tachyvox.formats.refusal import reading
from tachyvox.formats.volume import COMPLEX, LPS_TO_RAS, Volume, check_grid, check_size, ordered, spatial_shape
from tachyvox.system.atomic import PARTIAL_PREFIX, as_written, atomic_path

# By stored type, the narrowest that holds it among those that ITK is built for; else double.
VECTOR_TYPES = {"unsigned_char": "UC", "char": "SS", "short": "SS", "unsigned_short": "US", "float": "F"}
SCALAR_TYPES = {**VECTOR_TYPES, "int": "SI", "unsigned_int": "UI"}
LOCK = threading.Lock()  # ITK's NRRD and MetaImage code keeps global state


def read(kind: str, path: Path) -> Volume:
    with _itk() as itk, _named_in_unicode(path) as path:
        header = _header(kind, path)
        shape, components = _shape(header), header.GetNumberOfComponents()
        stored = header.GetComponentTypeAsString(header.GetComponentType())
        template, types = (itk.Image, SCALAR_TYPES) if components == 1 else (itk.VectorImage, VECTOR_TYPES)
        image_type = template[getattr(itk, types.get(stored, "D")), len(shape)]
        reader = itk.ImageFileReader[image_type].New(FileName=str(path), ImageIO=_io(kind))
        reader.Update()
        # The memoryview keeps ITK's buffer alive, which a plain view of its array would not.
        values = np.asarray(itk.array_view_from_image(reader.GetOutput()).data)
        by_channel = values.reshape(-1, *spatial_shape(shape)[::-1], components).transpose(0, 4, 3, 2, 1)
        return Volume(by_channel.reshape(-1, *spatial_shape(shape)), _affine(header), columns_first=True)


def write(kind: str, path: Path, voxels: np.ndarray, like: Path, amend: Callable[[Path], None] | None = None) -> None:
    """`amend` may change the written header before it gets its name."""
    with _itk() as itk:
        with reading(like), _named_in_unicode(like) as readable:
            header = _header(kind, readable)
        shape = _shape(header)
        check_grid(voxels, shape)
        shape = shape if np.prod(shape[3:]) == 1 else shape[:3]
        dtype = np.dtype(np.int16) if voxels.dtype == np.int8 else voxels.dtype
        values = ordered(voxels, "F", dtype).T.reshape(shape[::-1])
        image = itk.image_view_from_array(values)
        axes, origin = _geometry(header, len(shape))
        spacing = np.linalg.norm(axes, axis=0)
        image.SetSpacing(spacing.tolist())
        image.SetOrigin(origin.tolist())
        image.SetDirection(itk.matrix_from_array(np.ascontiguousarray(axes / spacing)))
        writer = itk.ImageFileWriter[type(image)].New(Input=image, ImageIO=_io(kind))
        writer.UseCompressionOn()
        writer.SetCompressionLevel(1)
        _write_header_last(writer, path, amend)


def _write_header_last(writer: Any, path: Path, amend: Callable[[Path], None] | None) -> None:
    """A detached header names its data file after itself, so both are written under their names, in a hidden folder."""
    with atomic_path(path) as partial, tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as folder:
        written = Path(folder, as_written(path.stem).replace("\\", "_") + path.suffix.lower())
        try:
            with _named_in_unicode(Path(folder)) as writable:
                writer.SetFileName(str(writable / written.name))
                writer.Update()
        except RuntimeError as error:
            raise OSError(_description(error)) from error
        if amend:
            amend(written)
        written.replace(partial)
        for data_file in Path(folder).iterdir():
            path.unlink(missing_ok=True)  # an older header must not describe the new data
            data_file.replace(path.with_name(data_file.name))


@contextmanager
def _itk() -> Iterator[Any]:
    with LOCK:
        import itk

        try:
            yield itk
        except RuntimeError as error:
            raise ValueError(f"it is truncated or damaged ({_description(error)})") from error


@contextmanager
def _named_in_unicode(path: Path) -> Iterator[Path]:
    """Yields the path, or a link to it where it is not UTF-8, which ITK cannot take."""
    if as_written(str(path)) == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="tachyvox-") as folder:
        is_own_name = as_written(path.name) != path.name
        link = Path(folder, "link" + as_written(path.suffix))
        link.symlink_to((path if is_own_name else path.parent).absolute())
        yield link if is_own_name else link / path.name


def _description(error: RuntimeError) -> str:
    """The last line of ITK's message, without its source location and object address."""
    return re.sub(r"^.*\(0x[0-9a-f]+\): |^\[nrrd\] \w+: ", "", str(error).strip().splitlines()[-1])


def _io(kind: str) -> Any:
    import itk

    return getattr(itk, f"{kind}ImageIO").New()


def _header(kind: str, path: Path) -> Any:
    header = _io(kind)
    header.SetFileName(str(path))
    header.ReadImageInformation()
    check_size((*_shape(header), header.GetNumberOfComponents()))
    if not 2 <= header.GetNumberOfDimensions() <= 4:
        raise ValueError(f"it has {header.GetNumberOfDimensions()} axes, not 2 to 4")
    if header.GetPixelTypeAsString(header.GetPixelType()) == "complex":
        raise ValueError(COMPLEX)
    return header


def _shape(header: Any) -> tuple[int, ...]:
    return tuple(header.GetDimensions(axis) for axis in range(header.GetNumberOfDimensions()))


def _geometry(header: Any, axis_count: int) -> tuple[np.ndarray, np.ndarray]:
    """A step along each of the first axes, as columns, and the origin; in LPS."""
    steps = [np.multiply(header.GetDirection(axis)[:axis_count], header.GetSpacing(axis)) for axis in range(axis_count)]
    return np.column_stack(steps), np.array([header.GetOrigin(axis) for axis in range(axis_count)])


def _affine(header: Any) -> np.ndarray:
    count = min(header.GetNumberOfDimensions(), 3)
    affine = np.eye(4)
    affine[:count, :count], affine[:count, 3] = _geometry(header, count)
    return LPS_TO_RAS @ affine
