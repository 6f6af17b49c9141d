import csv
import re
import shutil

import cv2
import jax
import numpy as np
import pytest
import tifffile

from jaxvessel import InputError, load_model, predict_archive, train
from jaxvessel.cli import main
from jaxvessel.generic.crops import draw_crop, gather
from jaxvessel.generic.model import Classes, Scaling
from jaxvessel.generic.train import _network
from jaxvessel.metrics import confusion
from jaxvessel.models.networks import weights_of
from tests.generic.cells import draw_cells, save_set

SHORT = ["--steps", "140", "--batch-size", "4", "--crop-px", "48", "--learning-rate", "0.004"]


def command(*words):
    return main([str(word) for word in words])


def worst_dice(found, truth):
    return min(confusion(found == value, truth == value).dice for value in np.unique(truth))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model for five 16-bit channels and three classes, beside its images/ and labels/."""
    folder = tmp_path_factory.mktemp("Okafor")
    save_set(folder, 6, channels=5)
    path = folder / "cells.safetensors"
    folders = folder / "images", "--labels", folder / "labels"
    assert command("train", *folders, "--recipe", "generic", "-o", path, *SHORT) == 0
    return path


def test_a_mosaic_gets_the_labels_of_its_tiles(model, tmp_path, out):
    tiles, truths = zip(*save_set(tmp_path, 4, 100, channels=5, shape=(128, 128)), strict=True)
    # The bright half would change any scale that depended on the image.
    mosaic = np.vstack([np.hstack(tiles), np.full((128, 512, 5), 3200, np.uint16)])
    tifffile.imwrite(tmp_path / "images/mosaic.tif", np.moveaxis(mosaic, -1, 0))
    tifffile.imwrite(tmp_path / "images/bytes.tif", tiles[0].astype(np.uint8))
    tifffile.imwrite(tmp_path / "images/grey.tif", tiles[0][..., 0])
    assert command("predict", tmp_path / "images", "--model", model, "-o", out) == 1

    apart = np.hstack([tifffile.imread(out / f"labels/{n}.tif.tif") for n in range(4)])
    together = tifffile.imread(out / "labels/mosaic.tif.tif")
    assert worst_dice(apart, np.hstack(truths)) > 0.85
    assert (together[:112] == apart[:112]).mean() > 0.995
    rows = {r["input"]: r for r in csv.DictReader((out / "results.csv").read_text().splitlines())}
    assert int(rows["mosaic.tif"]["class_2_px"]) == (together == 2).sum()
    assert rows["mosaic.tif"]["precision"] == "int8"
    assert "has uint8 values, but the model takes uint16" in rows["bytes.tif"]["reason"]
    assert "has 1 channel, but the model takes 5" in rows["grey.tif"]["reason"]
    assert not re.search(rb"Okafor|_mask|\.tif", model.read_bytes())
    assert min(load_model(model).about["validation_dice"].values()) > 0.8


def test_fine_tuning_learns_a_new_meaning_of_the_labels(model, tmp_path, out):
    swap = np.uint8([0, 2, 1])
    shutil.copytree(model.with_name("images"), tmp_path / "images")
    (tmp_path / "labels").mkdir()
    for path in model.with_name("labels").iterdir():
        cv2.imwrite(str(tmp_path / "labels" / path.name), swap[cv2.imread(str(path), 0)])
    folders = tmp_path / "images", "--labels", tmp_path / "labels"
    assert command("train", *folders, "--from", model, "-o", tmp_path / "tuned", *SHORT) == 0
    assert load_model(tmp_path / "tuned").about["started_from"] == load_model(model).checksum

    image, truth = draw_cells(100, 5)
    tifffile.imwrite(tmp_path / "new.tif", image)
    predict_archive(tmp_path / "tuned", tmp_path / "new.tif", out, probabilities=True)
    found = tifffile.imread(out / "labels/new.tif.tif")
    assert worst_dice(found, swap[truth]) > 0.8
    probabilities = tifffile.imread(out / "probabilities/new.tif.tif")
    np.testing.assert_array_equal(probabilities.argmax(-1), found)
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-5)


def test_a_new_class_gets_a_new_output_and_the_others_keep_theirs(model):
    parent = load_model(model)
    _, network = _network(parent, Classes([0, 1, 2]), 5, Classes([0, 1, 2, 9]), 0)
    head = weights_of(network)["head.kernel"]
    np.testing.assert_array_equal(head[..., :3], parent.weights["head.kernel"])
    assert head.shape[-1] == 4 and not head[..., 3].any()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("segment IMAGES -o OUT --model MODEL", "run it with `jaxvessel predict`"),
        ("segment IMAGES -o OUT --measure --disc-model MODEL", "`jaxvessel predict`"),
        ("evaluate INDEX --model MODEL", "`jaxvessel predict`"),
        ("em segment IMAGES -o OUT --model MODEL", "not an EM model"),
        ("train INDEX -o OUT --recipe default --teacher MODEL", "`jaxvessel predict`"),
        ("train INDEX -o OUT --from MODEL", "IMAGES --labels LABELS"),
        ("train INDEX -o OUT --from MODEL --recipe av", "is a generic model"),
        ("train IMAGES --labels LABELS -o OUT --from av --recipe generic", "is a fundus model"),
        ("train IMAGES --labels LABELS -o OUT --recipe generic --teacher av", "does not apply"),
        ("train INDEX -o OUT --from default --no-mirror", "does not apply to a fundus model"),
        ("train IMAGES -o OUT --from default", "--labels"),
        ("predict IMAGES -o OUT --model default", "run it with `jaxvessel segment`"),
        ("predict IMAGES -o OUT --model MODEL --window-px 64", "a model takes no window_px"),
    ],
)
def test_fundus_and_generic_models_cannot_be_confused(model, tmp_path, out, capsys, words, message):
    (index := tmp_path / "index.csv").write_text("image,vessels\na.png,b.png\n")
    folders = {name.upper(): model.with_name(name) for name in ("images", "labels")}
    paths = {"MODEL": model, "OUT": out, "INDEX": index} | folders
    assert command(*(paths.get(word, word) for word in words.split())) == 2
    assert message in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"channels": 5}, r"1\.tif: has 5 channels of uint16, but 0\.tif has 1 channel of uint16"),
        ({"dtype": np.uint8}, r"1\.tif: has 1 channel of uint8"),
        ({"shape": (96, 90)}, r"1_mask\.png: the picture is 96x96, but its image is 90x96"),
    ],
)
def test_an_image_that_does_not_belong_in_the_set_is_named(tmp_path, odd, message):
    save_set(tmp_path, 2)
    tifffile.imwrite(tmp_path / "images/1.tif", draw_cells(1, **odd)[0].squeeze())
    with pytest.raises(InputError, match=message):
        train(tmp_path / "images", tmp_path / "m", labels=tmp_path / "labels", recipe="generic")


def test_grey_that_was_saved_as_rgba_is_still_grey():
    grey = draw_cells(0, dtype=np.uint8)[0]
    scaling = Scaling.of_images([grey], grey.size)
    saved = np.dstack([grey, grey, grey, np.full_like(grey, 255)])
    scaling.check(saved, "a")
    np.testing.assert_array_equal(scaling.apply(saved, "a"), scaling.apply(grey, "a"))
    saved[0, 0, 1] += 1
    with pytest.raises(InputError, match="a: has 4 channels, but the model takes 1"):
        scaling.apply(saved, "a")


def test_crops_keep_their_labels_and_often_show_a_rare_class(tmp_path):
    labels = [np.zeros((600, 700), np.uint8), np.ones((20, 90), np.uint8)]
    labels[0][-3:, -3:] = 2
    source = gather([100.0 * plane[..., None] for plane in labels], labels, 0, tmp_path)
    options = {"scaling": Scaling("float", [0], [100]), "side_px": 32, "mirror": True}
    crop = jax.jit(jax.vmap(lambda key: draw_crop(source, key, **options)))
    images, inside, classes = jax.device_get(crop(jax.random.split(jax.random.key(0), 200)))
    assert (images[..., 0].round() == classes)[inside].mean() > 0.9999
    assert set(inside.sum((1, 2)).tolist()) == {32 * 32, 20 * 32}
    assert (classes == 2).any((1, 2)).mean() > 0.1
