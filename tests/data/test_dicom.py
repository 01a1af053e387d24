import io
import sys

import numpy as np
import pydicom
import pytest

from jtrain.data.formats import images
from jtrain.errors import BadInputError

RAMP = np.arange(0, 4096, 16, np.uint16).reshape(16, 16)


def dicom(pixels=RAMP, shown_as="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.DigitalXRayImageStorageForPresentation
    dataset.set_pixel_data(pixels, shown_as, 12 if pixels.dtype == np.uint16 else 8)
    dataset.update(tags)
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def window(values, centre, width):
    """The linear window of DICOM's part 3, C.11.2.1.2."""
    return ((values - (centre - 0.5)) / (width - 1) + 0.5).clip(0, 1)


def halving_table():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 16])
    table.add_new("LUTData", "US", list(range(0, 4096 * 8, 8)))
    return [table]


def empty_table():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", None)
    table.add_new("LUTData", "OW", None)
    return [table]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"WindowCenter": 0, "WindowWidth": 0, "RescaleSlope": None, "RescaleIntercept": None}, RAMP / RAMP.max()),
        ({"WindowCenter": [1000, 3000], "WindowWidth": [500, 20]}, window(RAMP, 1000, 500)),
        ({"WindowCenter": 1000, "WindowWidth": 500, "shown_as": "MONOCHROME1"}, 1 - window(RAMP, 1000, 500)),
        (
            {"WindowCenter": 40, "WindowWidth": 900, "RescaleSlope": 2, "RescaleIntercept": -1024},
            window(2.0 * RAMP - 1024, 40, 900),
        ),
        ({"VOILUTSequence": halving_table()}, RAMP / 8192),
        ({"pixels": np.full((2, 2, 3), (255, 51, 0), np.uint8), "shown_as": "RGB"}, np.full((2, 2, 3), (1, 0.2, 0))),
        ({"VOILUTSequence": empty_table(), "WindowCenter": 1000, "WindowWidth": 500}, window(RAMP, 1000, 500)),
        ({"ModalityLUTSequence": empty_table(), "VOILUTSequence": empty_table() + halving_table()}, RAMP / 8192),
        ({"RescaleSlope": 2, "RescaleIntercept": None}, RAMP / RAMP.max()),
    ],
    ids=["no window", "window", "monochrome1", "rescaled", "lookup table", "colour", "empty", "both", "no intercept"],
)
def test_dicom_reads_as_a_viewer_shows_it(keys, expected):
    np.testing.assert_allclose(images.decode(dicom(**keys)), 255 * expected, atol=0.6)


def test_what_cannot_be_shown_is_explained(monkeypatch):
    with pytest.raises(BadInputError, match="exactly one image"):
        images.decode(dicom(np.stack([RAMP, RAMP])))
    with pytest.raises(BadInputError, match="damaged"):
        images.decode(dicom()[:-100])
    content = dicom()
    monkeypatch.delattr("jtrain.data.formats.dicom")
    monkeypatch.setitem(sys.modules, "jtrain.data.formats.dicom", None)
    with pytest.raises(BadInputError, match=r"`dicom`.* -m pip install 'pydicom>=3'"):
        images.decode(content)


def test_a_real_x_ray_looks_the_same_as_dicom_and_as_16_bit_png(real_data):
    chest, png, limb = (
        np.asarray(images.decode((real_data / "classify" / name).read_bytes()), float)
        for name in ("RG1_J2KI.dcm", "RG1_16bit_derived.png", "RG3_J2KI.dcm")
    )
    assert np.corrcoef(chest[::4, ::4].ravel(), png.ravel())[0, 1] > 0.999
    assert np.abs(chest[::4, ::4] - png).mean() < 15
    assert limb.shape == (1760, 1760) and np.ptp(limb) > 200
