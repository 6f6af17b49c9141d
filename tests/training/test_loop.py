import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxvessel import UsageError
from jaxvessel.training import fit

X = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
DATA = X, X @ np.float32([[3], [-2]])


def draw(data, key):
    rows = jax.random.choice(key, 64, (8,))
    return data[0][rows], data[1][rows]


def loss(network, batch):
    return jnp.mean((network(batch[0]) - batch[1]) ** 2)


def run(steps=40, rate=0.1, **options):
    network = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    history = fit(network, draw, loss, DATA, optimizer=optax.sgd(rate, 0.5), steps=steps, **options)
    return np.asarray(network.kernel[...]), history


def test_finds_the_known_answer():
    kernel, history = run(steps=100)
    np.testing.assert_allclose(kernel, [[3], [-2]], atol=1e-3)
    assert [record["step"] for record in history] == [20, 40, 60, 80, 100]


def test_a_batch_in_parts_gives_the_step_of_the_whole(monkeypatch):
    whole = run(steps=3)[0]
    for cores in "1", "3", "64":
        monkeypatch.setenv("PJRT_NPROC", cores)
        np.testing.assert_allclose(run(steps=3, in_parts=True)[0], whole, rtol=1e-5)


def test_resumed_equals_uninterrupted_and_seeds_matter(tmp_path):
    calls = []

    def interrupt(network):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return {}

    options = {"rate": 0.01, "checkpoint": tmp_path / "state", "validate": interrupt}
    with pytest.raises(KeyboardInterrupt):
        run(**options)
    with pytest.raises(UsageError, match="other data or settings"):
        run(**options, identity="other")
    resumed, history = run(**options)

    assert len(calls) == 3 + 3  # the two finished fifths were not repeated
    straight, straight_history = run(rate=0.01)
    np.testing.assert_array_equal(resumed, straight)
    assert history == straight_history
    assert not np.array_equal(run(rate=0.01, seed=1)[0], straight)


def test_divergence_is_an_error():
    with pytest.raises(UsageError, match="diverged"):
        run(rate=1e6)
