import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
import skimage.data

from jaxvessel import (
    InputError,
    Segmenter,
    UsageError,
    evaluate,
    io,
    load_model,
    segment_batch,
    train,
)
from jaxvessel.cli import main
from jaxvessel.files import replace_file
from jaxvessel.fundus.examples import INSIDE, LABELS, SCORED, read_example, taught_example
from jaxvessel.fundus.index import Row, read_index
from jaxvessel.fundus.pools import training_pool
from jaxvessel.fundus.provenance import TrainingSet
from jaxvessel.fundus.recipes import RECIPES, Recipe
from jaxvessel.metrics import confusion

PHOTO = cv2.resize(skimage.data.retina(), (540, 540), interpolation=cv2.INTER_AREA)
FOLDERS = ("photos", "labels")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A user's set, model-labelled and then thickened, so that there is a new style to learn."""
    folder = tmp_path_factory.mktemp("study")
    thick = cv2.dilate(segment_batch([PHOTO])[0].mask.view(np.uint8), None).view(bool)
    lines = ["image,vessels,split"]
    for turn in range(3):
        names = [f"{kind}/Okafor {turn}.png" for kind in FOLDERS]
        for name, picture in zip(names, (PHOTO, thick), strict=True):
            replace_file(folder / name, io.encode_png(np.rot90(picture, turn).copy()))
        lines.append(",".join([*names, "train"]))
    (folder / "unsplit.csv").write_text("\n".join(line.rpartition(",")[0] for line in lines))
    lines.append("absent.png,absent-v.png,test")  # training must never open a test row
    (folder / "index.csv").write_text("\n".join(lines))
    return folder / "index.csv", thick


def test_fine_tuning_learns_a_users_labels(study, tmp_path):
    index, thick = study
    out, photos, labels = tmp_path / "tuned.safetensors", *map(index.with_name, FOLDERS)
    options = ["--from", "default", "--steps", "40", "--batch-size", "4", "--crop-px", "64"]
    assert main(["train", str(photos), "--labels", str(labels), "-o", str(out), *options]) == 0

    before, after = (segment_batch([PHOTO], model)[0].mask for model in ("default", out))
    assert confusion(after, thick).dice > confusion(before, thick).dice + 0.08
    assert load_model(out).calibration_checksum
    about = load_model(out).about
    assert about["started_from"] == load_model("default").checksum
    assert (about["trained_on"], about["validated_on"]) == ({"all": 2}, {"all": 1})
    assert list(tmp_path.iterdir()) == [out]
    assert not re.search(b"Okafor|study|photos", out.read_bytes())

    inherited = TrainingSet.of_model(load_model("default")).fingerprints
    assert inherited.items() < TrainingSet.of_model(load_model(out)).fingerprints.items()
    with pytest.raises(UsageError, match="trained on all 3 of these"):
        evaluate(index.with_name("unsplit.csv"), out)


def test_a_new_network_learns_from_a_teacher_and_the_labels(study, tmp_path):
    shape = {"widths": [16], "convs_down": [2], "convs_up": []}
    recipe = Recipe(
        *("vessels", RECIPES["default"].architecture | shape, (512, 1024)),
        **{"steps": 100, "batch_size": 4, "crop_px": 48, "degradation": 0, "teacher": "default"},
    )
    model = train(study[0], tmp_path / "m", recipe=recipe, learning_rate=0.02)
    assert model.about["history"][-1]["auc"] > 0.85
    assert {"all", "DRIVE"} < set(TrainingSet.of_model(model).fingerprints)

    short = {"steps": 2, "batch_size": 4, "crop_px": 48, "degradation": 0, "teacher": None}
    kept = train(
        study[0], tmp_path / "r", start_from=model, recipe="robust", parent_share=1, **short
    )
    assert kept.about["recipe"]["impaired_share"] > 0
    for name, weight in model.weights.items():
        np.testing.assert_allclose(kept.weights[name], weight, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"recipe": "best"}, "no recipe 'best'"),
        ({"recipe": "disc"}, "no train row has labels in the column 'disc'"),
        ({"datasets": ["DRIVE"]}, "no train rows in the dataset DRIVE"),
        ({"validation_share": 10}, "validation share"),
        ({"start_from": "default", "crop_px": 50}, "multiple of 16"),
        ({"recipe": "robust"}, "name one with --from"),
        ({"start_from": "default", "shares": {"all": 0}}, "a share of 0"),
    ],
)
def test_a_run_that_cannot_work_is_refused(study, tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        train(study[0], tmp_path / "m", **options)


def test_a_teacher_is_mixed_into_labels_and_stands_in_for_missing_ones(study, tmp_path, caplog):
    labelled = read_index(study[0])[0]
    bare, broken = replace(labelled, vessels=None), Row("all", "train", tmp_path / "absent.png")
    recipe = replace(RECIPES["default"], no_retina_share=0, teacher_shares={"own": 0})
    rows = [replace(labelled, dataset="own"), labelled]
    pool, used, _ = training_pool(rows, [broken, bare], recipe, load_model("default"), tmp_path)
    assert used == [bare]
    assert "absent.png" in caplog.text
    own, mixed, taught = np.split(pool.pixels[:, LABELS].astype(float), 3)
    inside = np.split(pool.pixels[:, INSIDE], 3)[0] > 0
    assert set(np.unique(own)) == {0, 255}
    np.testing.assert_allclose(mixed, (own + taught) / 2, atol=1)
    expected = Segmenter()(PHOTO).working.ravel()
    np.testing.assert_allclose(taught[inside, 0], 255 * expected[inside], atol=0.51)


def test_a_teacher_of_arteries_and_veins_gives_what_most_views_say():
    class Fickle:
        """Sees an artery and a crossing, but unless it is mirrored takes the artery for a vein."""

        model = load_model("av")

        def probabilities(self, frame, zoom):
            artery, crossing = np.moveaxis(frame.pixels[..., :2, None] > 0, 2, 0)
            return artery * ([0.1, 0.7] if artery[0, 0] else [0.7, 0.1]) + crossing * 0.9

    example = np.zeros((4, 4, 7), np.uint8)
    example[0, 0, 0] = example[1, 2, 1] = example[..., INSIDE] = 255
    labels = taught_example(example, Fickle(), 1)[..., LABELS] / 255
    np.testing.assert_allclose(labels[0, 0], 0.8 * np.array([2.2, 1]) ** 2 / 5.84, atol=0.005)
    np.testing.assert_allclose(labels[1, 2], 0.9, atol=0.005)
    assert np.count_nonzero(labels) == 4


def test_artery_and_vein_colours_become_two_planes(tmp_path):
    colours = np.zeros_like(PHOTO)
    for row, colour in enumerate([(255, 0, 0), (0, 0, 255), (0, 255, 0), (255, 255, 255)]):
        colours[200 + 20 * row : 220 + 20 * row] = colour
    (tmp_path / "a.png").write_bytes(io.encode_png(PHOTO))
    (tmp_path / "av.png").write_bytes(io.encode_png(colours))
    row = Row("all", "train", tmp_path / "a.png", av=tmp_path / "av.png")
    column = read_example(row, "av", 2, (512, 1024))[[210, 230, 250, 270], 270]
    assert column[:3, LABELS].tolist() == [[255, 0], [0, 255], [255, 255]]
    assert column[:, SCORED].tolist() == [255, 255, 255, 0]

    (tmp_path / "av.png").write_bytes(io.encode_png(colours[1:]))
    with pytest.raises(InputError, match=r"av\.png: the picture is 540x539"):
        read_example(row, "av", 2, (512, 1024))


@pytest.mark.parametrize("column", ["vessels", "av", "disc", "fov"])
@pytest.mark.parametrize("surround", [0, 255])
def test_inverted_labels_are_refused_in_training_and_in_scoring(tmp_path, column, surround):
    field = cv2.circle(np.zeros_like(PHOTO), (270, 270), 255, (255, 255, 255), -1)
    spot = cv2.circle(np.zeros_like(PHOTO), (200, 270), 40, (255, 255, 255), -1)
    pictures = {"image": PHOTO, "fov": field, "vessels": spot, "disc": spot}
    pictures["av"] = spot * np.uint8([1, 0, 0])
    for part in "masks", "av", "disc":
        replace_file(tmp_path / f"out/{part}/image.png", io.encode_png(spot))
    outside = 255 if column == "fov" else surround
    pictures[column] = np.where(field, 255 - pictures[column], outside).astype(np.uint8)
    for name, picture in pictures.items():
        replace_file(tmp_path / f"{name}.png", io.encode_png(picture))
    index = tmp_path / "i.csv"
    index.write_text(f"{','.join(pictures)}\n{'.png,'.join(pictures)}.png")

    parent = column if column in ("av", "disc") else "default"
    with pytest.raises(InputError, match=rf"{column}\.png: the .* inverted"):
        train(index, tmp_path / "m", start_from=parent)
    with pytest.raises(InputError, match=rf"{column}\.png: the .* inverted"):
        evaluate(index, results=tmp_path / "out")


def test_pictures_of_other_things_do_not_make_a_fundus_model_unasked(tmp_path):
    coins = skimage.data.coins()
    replace_file(tmp_path / "images/a.png", io.encode_png(coins))
    replace_file(tmp_path / "labels/a.png", io.encode_png(coins > 150))
    with pytest.raises(UsageError, match="--recipe generic"):
        train(tmp_path / "images", tmp_path / "m", labels=tmp_path / "labels")


def test_an_index_as_a_spreadsheet_saves_it(tmp_path):
    text = "\ufeffImage;Vessels;Split\r\neyes\\1.jpg; 1.png ;Training\r\n;;\r\n"
    (tmp_path / "i.csv").write_bytes(text.encode())
    expected = Row("all", "train", tmp_path / "eyes/1.jpg", vessels=tmp_path / "1.png")
    assert read_index(tmp_path / "i.csv") == [expected]

    (tmp_path / "i.csv").write_text("image,split\n1.jpg,train\n1.jpg,test\n")
    with pytest.raises(InputError, match=r"line 3: 1\.jpg is in two splits"):
        read_index(tmp_path / "i.csv")

    (tmp_path / "i.csv").write_text("image,split\n1.jpg,trian\n")
    with pytest.raises(InputError, match="line 2: the split is 'trian'"):
        read_index(tmp_path / "i.csv")
