import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxvessel import InputError
from jaxvessel.generic.labels import LabelFiles
from jaxvessel.generic.model import Classes
from tests.generic.cells import draw_cells

LABELS = draw_cells(0)[1]
MASK = (LABELS > 0).astype(np.uint8)
COLOURS = np.uint8([(0, 0, 0), (0, 0, 200), (255, 0, 0)])


def palette(indices, colours):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(np.ravel(colours).tolist())
    return picture


def read_labels(paths, known=None):
    files = LabelFiles(paths, known)
    return [files[number] for number in range(len(paths))], files.classes


def saved(folder, *pictures, suffix=".png"):
    paths = [folder / f"{number}{suffix}" for number in range(len(pictures))]
    for path, picture in zip(paths, pictures, strict=True):
        (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path)
    return paths


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    ("pictures", "expected", "classes"),
    [
        ([LABELS], LABELS, Classes([0, 1, 2])),
        ([LABELS * np.uint16(300)], LABELS, Classes([0, 300, 600])),
        ([np.dstack(3 * [LABELS * 127])], LABELS, Classes([0, 127, 254])),
        ([MASK * 255], MASK, Classes([0, 255])),
        ([MASK > 0], MASK, Classes([0, 1])),
        ([MASK, MASK * 255], MASK, Classes([0, 255])),
        ([np.dstack([*3 * [0 * MASK], 255 * MASK])], MASK, Classes([0, 255])),
        ([palette(LABELS, COLOURS[[0, 2, 1]])], LABELS, Classes([0, 1, 2])),
        ([COLOURS[LABELS]], LABELS, Classes([0, 200, 0xFF0000], True)),
        (
            [palette(LABELS, COLOURS), palette(2 - LABELS, COLOURS[::-1])],
            LABELS,
            Classes([0, 200, 0xFF0000], True),
        ),
    ],
)
def test_labels_as_people_save_them(tmp_path, suffix, pictures, expected, classes):
    planes, found = read_labels(saved(tmp_path, *pictures, suffix=suffix))
    assert found == classes
    for plane in planes:
        np.testing.assert_array_equal(plane, expected)


def test_a_mask_may_be_a_jpeg_or_have_soft_edges(tmp_path):
    paths = saved(tmp_path, MASK * 255, suffix=".jpg")
    planes, classes = read_labels(
        paths + saved(tmp_path, cv2.GaussianBlur(MASK * 255, (0, 0), 0.6))
    )
    assert classes == Classes([0, 255])
    assert min((plane == MASK).mean() for plane in planes) > 0.999


def test_there_may_be_many_classes(tmp_path):
    stripes = np.repeat(np.arange(40, dtype=np.uint8), 4)[None].repeat(30, 0)
    planes, classes = read_labels(saved(tmp_path, stripes, stripes[:, ::-1].copy()))
    assert classes.codes == list(range(40))
    np.testing.assert_array_equal(planes[0], stripes)


def test_a_fine_tuned_model_keeps_the_places_of_its_classes(tmp_path):
    planes, classes = read_labels(saved(tmp_path, LABELS), Classes([0, 2, 7]))
    assert classes.values.tolist() == [0, 2, 7, 1]
    np.testing.assert_array_equal(classes.values[planes[0]], LABELS)


def test_pictures_that_are_not_classes_are_refused(tmp_path):
    def refused(message, paths):
        with pytest.raises(InputError, match=message):
            read_labels(paths)

    refused("the same value", saved(tmp_path, 0 * LABELS))
    refused(r"0\.jpg: .* only along edges", saved(tmp_path, COLOURS[LABELS], suffix=".jpg"))
    refused("only along edges", saved(tmp_path, cv2.resize(LABELS * 127, (150, 150))))
    objects = [np.kron(np.arange(count, dtype=np.uint8), MASK[:5, :5] | 1) for count in (9, 12, 20)]
    refused("number each object", saved(tmp_path, *objects))
    tifffile.imwrite(tmp_path / "soft.tif", LABELS / np.float32(2))
    refused("whole numbers", [tmp_path / "soft.tif"])
