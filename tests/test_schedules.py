"""Schedules are data of one shape, with the values of Optax's."""

import jax
import numpy as np
import optax
import pytest

from optax_fused import schedules

STEPS = np.arange(130)
PAIRS = [
    (schedules.constant(0.3), lambda t: np.full(t.shape, 0.3)),
    (schedules.linear(1.0, 0.1, 50, 20), optax.linear_schedule(1.0, 0.1, 50, 20)),
    (schedules.linear(1.0, 0.1, 0), lambda t: np.ones(t.shape)),
    (
        schedules.warmup_cosine(0.1, 1.0, 10, 100, 0.2),
        optax.warmup_cosine_decay_schedule(0.1, 1.0, 10, 100, 0.2),
    ),
    (schedules.warmup_cosine(0.0, 1.0, 0, 100), optax.cosine_decay_schedule(1.0, 100)),
    (
        schedules.warmup_stable_decay(0.0, 1.0, 10, 60, 30, 0.1),
        lambda t: np.interp(t, [0, 10, 70, 100], [0, 1, 1, 0.1]),
    ),
    (
        schedules.piecewise(1.0, [("exponential", 100, 0.01)]),
        optax.exponential_decay(1.0, 50, 0.1, end_value=0.01),
    ),
    (
        schedules.piecewise(0.0, [("linear", 25, 0.2), ("inverse_sqrt", 75, 0.1)]),
        lambda t: np.where(t < 25, t / 125, np.clip(t, 25, 100) ** -0.5),
    ),
    (
        schedules.piecewise(
            1.0, [("constant", 40, 1.0), ("constant", 40, 0.5), ("constant", 1, 0)]
        ),
        optax.piecewise_constant_schedule(1.0, {40: 0.5, 80: 0.0}),
    ),
]


@pytest.mark.parametrize("ours, expected", PAIRS)
def test_values(ours, expected):
    np.testing.assert_allclose(ours(STEPS), expected(STEPS), rtol=2e-6, atol=1e-7)


def test_all_have_one_type():
    assert len({str(jax.tree.map(jax.typeof, ours)) for ours, _ in PAIRS}) == 1


def test_arguments_may_be_traced():
    values = jax.vmap(lambda peak, steps: schedules.warmup_cosine(0, peak, steps, 99)(5))
    np.testing.assert_allclose(values(np.array([1.0, 2.0]), np.array([10, 5])), [0.5, 2.0])
