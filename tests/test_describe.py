"""`describe` tells what will run."""

import jax
import jax.numpy as jnp
import optax

import optax_fused as of


def test_leaves_and_totals(capsys):
    params = {
        "w": jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16),
        "empty": jnp.zeros(0),
        "steps": jnp.arange(3),
    }
    tx = of.adamw(
        0.1,
        groups={"big": {"moments": "packed16"}},
        labels={"w": "big", "empty": "default", "steps": "default"},
        implementation="pallas",
    )
    of.describe(optax.chain(optax.clip(1.0), tx), params)
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert lines["w"].split()[-4:] == ["big", "packed16", "stochastic", "pallas"]
    assert lines["empty"].endswith("lax (the leaf is empty)")
    assert "not updated" in lines["steps"]
    assert lines["state:"].endswith("2.00 a parameter")
    assert lines["moved"].endswith("10.00 a parameter")
