import types

import jax
import numpy as np


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def mesh_on(platform, capability=""):
    """Stands in for a mesh of devices that this machine lacks."""
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    return types.SimpleNamespace(devices=np.array([device]), size=1)


def all_heads(model, params, images):
    """The main logits, then the auxiliary ones, without dropout."""
    logits, sown = model.apply({"params": params}, images, mutable="auxiliary")
    return [logits, *jax.tree.leaves(sown)]


def random_params(module, *inputs):
    """Parameters with nothing at zero or one, so that every term matters. Nothing is compiled."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]
    rng = np.random.default_rng(1)

    def draw(path, array):
        values = rng.normal(size=array.shape)
        if path[-1].key == "kernel":
            values /= np.sqrt(np.prod(array.shape[:-1]))
        else:
            values = 0.3 * values + (path[-1].key == "scale")
        return values.astype(np.float32)

    return jax.tree.map_with_path(draw, shapes)


def assert_matches(ours, reference, *arguments, tolerance=1e-4):
    """Equal values, and for each argument a gradient equal to the reference's finite difference."""
    rng = np.random.default_rng(2)
    precise = jax.tree.map(np.float64, list(arguments))
    expected = np.asarray(reference(*precise))
    probe = rng.normal(size=expected.shape).astype(np.float32)

    def probed(*inputs):
        values = jax.numpy.asarray(ours(*inputs))
        return (values * probe).sum(), values

    gradients, values = jax.jit(jax.grad(probed, range(len(arguments)), has_aux=True))(*arguments)
    assert values.shape == expected.shape
    np.testing.assert_allclose(values, expected, atol=tolerance, rtol=tolerance)

    for index, gradient in enumerate(gradients):
        direction = jax.tree.map(lambda x: rng.normal(size=x.shape), precise[index])

        def moved(by, index=index, direction=direction):
            inputs = list(precise)
            inputs[index] = jax.tree.map(lambda x, d: x + by * d, precise[index], direction)
            return (np.asarray(reference(*inputs)) * probe).sum()

        terms = jax.tree.leaves(
            jax.tree.map(lambda g, d: np.ravel(g) * d.ravel(), gradient, direction)
        )
        terms = np.concatenate(terms)
        slope = (moved(1e-8) - moved(-1e-8)) / 2e-8
        assert np.linalg.norm(terms) > 0
        assert abs(terms.sum() - slope) < 10 * tolerance * np.linalg.norm(terms)
