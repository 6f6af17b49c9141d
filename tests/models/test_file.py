import hashlib
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from jaxvessel import UsageError
from jaxvessel.models import Model, load_model, save_model, shipped_models
from jaxvessel.models.networks import load_network


def test_round_trip_and_checksum(tmp_path):
    weights = {"w": np.arange(6, dtype=np.float16).reshape(2, 3).T}
    model = Model({"name": "x"}, weights, {"diameter_px": [1, 2]}, 0.4, {"by": "é"})
    save_model(model, tmp_path / "m")
    loaded = load_model(tmp_path / "m")
    np.testing.assert_array_equal(loaded.weights["w"], weights["w"])
    assert (loaded.threshold, loaded.about) == (0.4, {"by": "é"})
    assert loaded.checksum == hashlib.sha256((tmp_path / "m").read_bytes()).hexdigest()


NEWER = safetensors.numpy.save({}, {"jaxvessel": json.dumps({"format": 99})})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "damaged"),
        (pickle.dumps({"w": 1}), "damaged"),
        (safetensors.numpy.save({"w": np.ones(3)}), "not a jaxvessel model"),
        (Model({}, {"w": np.ones(300)}).to_bytes()[:-9], "damaged"),
        (NEWER, "needs a newer jaxvessel"),
    ],
    ids=["empty", "pickle", "foreign", "truncated", "newer"],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "bad.bin").write_bytes(content)
    with pytest.raises(UsageError, match=f"bad.bin.*{cause}"):
        load_model(tmp_path / "bad.bin")


def test_an_unknown_name_lists_the_shipped_models():
    with pytest.raises(UsageError, match=r"defualt.*accurate.*default"):
        load_model("defualt")


def test_a_weight_of_the_wrong_shape_is_named():
    model = load_model("default")
    broken = replace(model, weights=model.weights | {"stem.bias": np.zeros(3, np.float32)})
    with pytest.raises(UsageError, match=r"stem.bias has shape \(3,\)"):
        load_network(broken)


def test_the_shipped_models_are_there_and_the_default_is_small():
    assert {"default", "accurate", "av", "disc"} <= set(shipped_models())
    assert len(load_model("default").to_bytes()) < 3e6
