"""Two exports have one key only if they are one program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from kerasfleet.backends.jax.sameness import key_of

SQUARE = jax.ShapeDtypeStruct((3, 3), "float32")
MAXIMUM, MINIMUM = (-np.inf, jax.lax.max), (np.inf, jax.lax.min)


def exported(function, *specs):
    return export.export(jax.jit(function))(*specs)


def key(function, spec=SQUARE):
    """The function is wrapped anew, so that JAX does not return an earlier trace."""
    return key_of(exported(lambda x: function(x), spec))


def with_element(value):
    array = np.zeros(500_000, "float32")
    array[250_000] = value
    return array


def with_own_derivative(factor):
    function = jax.custom_jvp(lambda x: x * factor)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents[0]))
    return function


def looping(x, factor):
    return jax.lax.scan(lambda total, row: (total + factor * row, None), x[0], x)[0]


def pooled(x, start, choose):
    return jax.lax.reduce_window(x, start, choose, (2, 2), (1, 1), "valid").sum()


VARIANTS = {
    "a last bit": (lambda x, v: x * v, np.float32(0.1), np.nextafter(np.float32(0.1), 1)),
    "the sign of zero": (lambda x, v: x * v, 0.0, -0.0),
    "an array": (lambda x, v: x + jnp.sum(with_element(v)), 0, 1),
    "an inner array": (lambda x, v: jax.jit(lambda y: y + jnp.sum(with_element(v)))(x), 0, 1),
    "a parameter": (lambda x, v: jnp.cumsum(x, v), 0, 1),
    "a type": (lambda x, v: x.astype(v).astype("float32"), "float16", "bfloat16"),
    "a precision": (lambda x, v: jnp.dot(x, x, precision=v), "default", "highest"),
    "an operand's place": (lambda x, v: jax.lax.sub(*[x, jnp.sin(x)][::v]), 1, -1),
    "a result's place": (lambda x, v: [x, jnp.sin(x)][::v], 1, -1),
    "a loop's body": (looping, 2.0, 3.0),
    "a branch": (lambda x, v: jax.lax.cond(x[0, 0] > 0, lambda: x, lambda: x * v), 2.0, 3.0),
    "a custom function": (lambda x, v: with_own_derivative(v)(x), 2.0, 3.0),
    "a random key": (lambda x, v: x + jax.random.normal(v), jax.random.key(1), jax.random.key(2)),
    "a pooling's gradient": (lambda x, v: jax.grad(pooled)(x, *v), MAXIMUM, MINIMUM),
    "a scatter": (lambda x, v: getattr(x.at[jnp.array([1])], v)(2.0), "add", "max"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_one_difference_gives_another_key(name):
    function, one, other = VARIANTS[name]
    first, again, second = (key(lambda x, v=v: function(x, v)) for v in (one, one, other))
    assert None not in (first, second)
    assert first == again != second


def test_shapes_and_settings_count():
    first = key(jnp.sin)
    assert key(jnp.sin, jax.ShapeDtypeStruct((3, 4), "float32")) != first
    with jax.default_matmul_precision("highest"):
        precise = key(lambda x: x @ x)
    with jax.default_matmul_precision("default"):
        assert key(lambda x: x @ x) != precise


def test_names_do_not_count():
    assert key(jax.named_call(jnp.sin, name="one")) == key(jax.named_call(jnp.sin, name="other"))


def test_it_counts_which_argument_is_read():
    one, other = (key_of(exported(lambda *x, i=i: jnp.sin(x[i]), SQUARE, SQUARE)) for i in (0, 1))
    assert one != other


def test_an_export_that_cannot_be_read_has_no_key(monkeypatch):
    monkeypatch.setattr(export.Exported, "mlir_module", lambda _: "a form of a later release")
    assert key(jnp.sin) is None
