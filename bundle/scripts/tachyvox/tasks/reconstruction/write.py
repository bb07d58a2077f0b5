"""Reconstructs whole files, a slice at a time, and writes them in fastMRI's submission format."""

from pathlib import Path

import numpy as np

from tachyvox.case import Case
from tachyvox.data.prefetch import prefetched
from tachyvox.data.preprocessed import Preprocessed
from tachyvox.engine.inference import Writer
from tachyvox.engine.procedure import DeviceNetwork
from tachyvox.formats.fastmri import KspaceHeader, read_header, write_reconstruction
from tachyvox.formats.nifti import write_with_affine
from tachyvox.report.pictures import Example
from tachyvox.settings import Settings
from tachyvox.tasks.reconstruction.preprocess import read_entry, traits_of
from tachyvox.tasks.reconstruction.sample import Masking
from tachyvox.tasks.reconstruction.score import volume_panels


class ReconstructionWriter(Writer):
    def __init__(self, settings: Settings) -> None:
        self._masking = Masking.of(settings)
        self._extensions = (".h5", ".nii.gz") if settings.nifti else (".h5",)

    def names(self, case: Case) -> list[str]:
        return [case.name + extension for extension in self._extensions]

    def load(self, case: Case) -> Preprocessed:
        header = read_header(case.images[0].path)
        return Preprocessed({}, {"path": case.images[0].path, "header": header, "traits": traits_of(header)})

    def predict(self, entry: Preprocessed, model: DeviceNetwork) -> tuple[np.ndarray, KspaceHeader]:
        path, header = entry.meta["path"], entry.meta["header"]
        read = self.stopwatch.timing("reading", lambda index: self._masking.measure(read_entry(path, index, header)))
        measurements = prefetched(read, range(header.slices), 1)
        return np.stack([measurement.reconstructed_by(model) for measurement in measurements]), header

    def is_empty(self, prediction: tuple[np.ndarray, KspaceHeader]) -> bool:
        return not prediction[0].any()

    def example(self, case: Case, prediction: tuple[np.ndarray, KspaceHeader]) -> Example:
        return Example(case.name, "", volume_panels(*prediction))

    def write(self, case: Case, prediction: tuple[np.ndarray, KspaceHeader], folder: Path) -> None:
        (volume, header), (submission, *nifti) = prediction, (folder / name for name in self.names(case))
        write_reconstruction(submission, volume)
        for path in nifti:  # the files hold voxel sizes, but no position in the patient
            spacing_mm = (*(header.pixel_size_mm or (1, 1)), header.slice_thickness_mm or 1)
            write_with_affine(path, volume.transpose(1, 2, 0), np.diag([*spacing_mm, 1]))
