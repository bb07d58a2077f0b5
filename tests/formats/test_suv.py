import numpy as np
import pytest

from clinic_files import save_series
from dicom_files import dataset
from tachyvox.case import Query
from tachyvox.layouts import find_cases
from tachyvox.scans.reading import read_scan

COUNTS = np.arange(1, 61).reshape(5, 4, 3) * 100
HALF_LIFE = 6000  # 100 minutes
AT_INJECTION = 70e3 / 350e6


def pet(folder, drug=None, each=lambda index: {}, **changes):
    given = {
        "RadionuclideTotalDose": 350e6,
        "RadionuclideHalfLife": HALF_LIFE,
        "RadiopharmaceuticalStartTime": "090000",
    }
    attributes = {
        **{"Modality": "PT", "Units": "BQML", "DecayCorrection": "START", "PatientWeight": 70},
        **{
            "SeriesDate": "20200102",
            "SeriesTime": "104000",
            "AcquisitionDate": "20200102",
            "AcquisitionTime": "104500",
        },
        "RadiopharmaceuticalInformationSequence": [dataset(**{**given, **(drug or {})})],
    }
    save_series(folder, COUNTS, each=each, **{**attributes, **changes})
    scan = read_scan(find_cases([folder], Query(False)).cases[0])
    return scan.image[0, ::-1, ::-1] / COUNTS, scan.notes


@pytest.mark.parametrize(
    "changes, halvings",
    [
        ({}, 1),
        ({"DecayCorrection": "ADMIN"}, 0),
        ({"SeriesDate": "19990101", "SeriesTime": "120000", "AcquisitionTime": "104000"}, 1),
        ({"SeriesTime": "002000", "AcquisitionTime": "002000", "drug": {"RadiopharmaceuticalStartTime": "210000"}}, 2),
        ({"drug": {"RadiopharmaceuticalStartTime": "", "RadiopharmaceuticalStartDateTime": "20200102090000.00"}}, 1),
        ({"drug": {"RadionuclideTotalDose": 350}, "PatientWeight": 70000}, 1),
        ({"SeriesTime": "150000", "each": lambda index: {"AcquisitionTime": f"104{index}00"}}, 1),
        ({"SeriesTime": "150000", "FrameReferenceTime": 301000, "ActualFrameDuration": 2000}, 1),
        (
            {
                "drug": {
                    "RadionuclideHalfLife": 86400,
                    "RadiopharmaceuticalStartDateTime": "20191230104000",
                    "RadiopharmaceuticalStartTime": "104000",
                }
            },
            3,
        ),
    ],
    ids=[
        "start",
        "admin",
        "shifted date",
        "midnight",
        "date and time",
        "MBq and grams",
        "reconstructed later",
        "frame time",
        "days",
    ],
)
def test_activity_becomes_suv_by_body_weight(changes, halvings, tmp_path):
    factors, notes = pet(tmp_path, **changes)
    assert np.allclose(factors, AT_INJECTION * 2**halvings, rtol=1e-4) and not notes


def test_slices_without_a_decay_correction_each_get_their_own(tmp_path):
    times = ["085959", "103959", "121959"]
    factors, _ = pet(
        tmp_path, each=lambda k: {"AcquisitionTime": times[k]}, DecayCorrection="NONE", ActualFrameDuration=2000
    )
    assert np.allclose(factors, AT_INJECTION * np.array([1, 2, 4]), rtol=1e-4)


def test_without_a_weight_it_stays_and_says_so(tmp_path):
    factors, (note,) = pet(tmp_path, PatientWeight=None)
    assert (factors == 1).all() and "stays in Bq/ml" in note and "PatientWeight" in note


def test_a_placeholder_for_the_injections_time_is_not_used(tmp_path):
    factors, (note,) = pet(
        tmp_path, {"RadiopharmaceuticalStartTime": "000000"}, SeriesTime="080000", AcquisitionTime="080000"
    )
    assert (factors == 1).all() and "do not fit" in note


def test_suv_is_not_converted_again(tmp_path):
    factors, notes = pet(tmp_path, Units="GML")
    assert (factors == 1).all() and not notes
