from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxvessel import UsageError
from jaxvessel.engine import Engine
from jaxvessel.engine.grid import lay_grid
from jaxvessel.models import Backend, Model, Tiling, load_model
from jaxvessel.models.networks import load_network, new_network, weights_of

SMALL = {
    **{"name": "unet", "channels": 3, "classes": 2, "widths": [16, 16], "windows_px": [48, 64]},
    **{"convs_down": [1, 1], "convs_up": [1]},
}


def random_model(architecture):
    random = np.random.default_rng(0)
    weights = weights_of(new_network(architecture))
    # Non-zero biases, or empty canvas would stay empty for the wrong reason.
    noisy = {k: w + random.normal(0, 0.03, w.shape).astype(w.dtype) for k, w in weights.items()}
    return Model(architecture, noisy)


@pytest.fixture(scope="module")
def model():
    return random_model(SMALL)


@pytest.fixture(scope="module")
def engine(model):
    return Engine(model)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def whole(model, image, inside):
    """One call of the plain XLA network, with no grid."""
    network = load_network(model)
    padding = [(0, -side % network.layout.step_px) for side in inside.shape]
    logits = jax.jit(network.__call__)(np.pad(image, [*padding, (0, 0)]), np.pad(inside, padding))
    return jax.nn.sigmoid(logits)[tuple(map(slice, inside.shape))] * inside[..., None]


@pytest.mark.parametrize("trims", [False, True])
def test_the_grid_writes_every_pixel_once_and_from_the_right_place(trims):
    random = np.random.default_rng(0)
    for _ in range(100):
        halo = int(random.integers(0, 9))
        tiling = Tiling((20, 32), halo, trims)
        shape = tuple(random.integers(1, 90, 2))
        image, total = 1 + random.permutation(np.prod(shape)).reshape(shape), np.zeros(shape, int)
        sides, patches = lay_grid(shape, tiling)
        for patch in patches:
            window = np.zeros(sides, int)
            window[patch.placed] = image[patch.source]
            output = window[halo : sides[0] - halo, halo : sides[1] - halo] if trims else window
            total[patch.target] += output[patch.kept]
        np.testing.assert_array_equal(total, image)


def test_tiled_equals_whole_image(model, engine):
    image = noise(131, 170, 3)
    inside = np.hypot(*np.indices((131, 170)) - 60) < 75
    np.testing.assert_allclose(
        engine.predict(image, inside), whole(model, image, inside), atol=1e-5
    )


def test_tiled_equals_whole_volume():
    model = random_model(SMALL | {"axes": 3, "fold": False, "widths": [4, 4], "windows_px": [20]})
    volume, inside = noise(9, 33, 26, 3), np.ones((9, 33, 26), bool)
    np.testing.assert_allclose(
        Engine(model).predict(volume), whole(model, volume, inside), atol=1e-5
    )


def test_the_default_model_has_no_seams():
    import skimage.data

    model = load_model("default")
    image = skimage.data.retina()[500:700, :1300]
    inside = image.max(-1) > 20
    engine = Engine(model, precision="float32")
    assert len(lay_grid(inside.shape, engine.tiling)[1]) > 1
    np.testing.assert_allclose(
        engine.predict(image, inside), whole(model, image, inside), atol=1e-3
    )


def test_mirror_passes_average_the_mirrored_predictions(model, engine):
    image = noise(48, 48, 3)
    twice = Engine(replace(model, architecture=SMALL | {"passes": 2})).predict(image)
    expected = (engine.predict(image) + engine.predict(image[::-1, ::-1])[::-1, ::-1]) / 2
    np.testing.assert_allclose(twice, expected, atol=1e-6)


def test_a_result_does_not_depend_on_its_batch(model, engine):
    images = [noise(30 + 9 * seed, 48, 3, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(Engine(model, batch_size=5).predict, images))
    for image, result in zip(images, together, strict=True):
        np.testing.assert_allclose(result, engine.predict(image), atol=1e-6)


def test_fifty_sizes_compile_a_bounded_number_of_programs(model):
    engine = Engine(model)
    for height, width in np.random.default_rng(0).integers(1, 150, (50, 2)):
        assert engine.predict(noise(height, width, 3)).shape == (height, width, 2)
    assert 1 <= engine.compilations <= len(SMALL["windows_px"]) ** 2


def test_an_error_reaches_the_caller_and_the_engine_lives_on(engine):
    with pytest.raises(ValueError, match="cannot take"):
        engine.predict(noise(40, 40, 5))
    assert engine.predict(noise(40, 40, 3)).any()
    assert not engine.predict(noise(200, 40, 3), np.zeros((200, 40), bool)).any()


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_one_switch_leaves_none_of_our_kernels_in_a_model(precision, monkeypatch):
    def lowered():
        engine = Engine(load_model("default"), precision=precision)
        shape = (1, *2 * engine.tiling.windows_px[:1])
        windows, masks = np.zeros((*shape, 3), np.uint8), np.ones(shape, bool)
        return engine.function(engine.backend).lower(engine.weights, windows, masks).as_text()

    assert "@jaxvessel_" in lowered()
    monkeypatch.setenv("JAXVESSEL_PLAIN_XLA", "1")
    assert "@jaxvessel_" not in lowered()


@pytest.mark.parametrize(
    ("platform", "backend"),
    [("cuda", Backend("gpu", "bfloat16")), ("tpu", Backend("tpu", "bfloat16"))],
)
def test_the_function_lowers_for_accelerators(platform, backend):
    engine = Engine(load_model("default"), precision="bfloat16")
    windows, masks = np.zeros((2, 560, 560, 3), np.uint8), np.ones((2, 560, 560), bool)
    export = jax.export.export(engine.function(backend), platforms=[platform])
    exported = export(engine.weights, windows, masks)
    assert exported.out_avals[0].shape == (2, 560, 560, 1)
    assert "stablehlo.convolution" in exported.mlir_module()


def test_bad_options_are_refused(model):
    with pytest.raises(UsageError, match="precision"):
        Engine(model, precision="int4")
    with pytest.raises(UsageError, match="batch size"):
        Engine(model, batch_size=0)
