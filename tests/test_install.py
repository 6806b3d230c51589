"""The package installs into a clean environment, and trains from outside the checkout."""

import sys

import pytest
from support import ROOT, python

pytestmark = [pytest.mark.slow, pytest.mark.download, pytest.mark.optimized]

PROGRAM = """
import importlib.resources, importlib.util
import jax, jax.numpy as jnp, optax_fused as of

assert "site-packages" in of.__file__ and not importlib.util.find_spec("flax")
assert importlib.resources.files(of).joinpath("py.typed").is_file()
tx, params = of.adamw(0.1, moments="packed16"), jnp.ones(8)
step = jax.jit(lambda p, s: of.step(tx, 2 * p, s, p))
carry = params, tx.init(params)
for _ in range(100):
    carry = step(*carry)
print(jnp.abs(carry[0]).max())
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_trains(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    python("-m", "venv", "--without-pip", tmp_path / "env")
    clean = tmp_path / "env" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    python("-m", "pip", "--python", clean, "install", "--no-compile", requirement)
    assert float(python("-c", PROGRAM, cwd=tmp_path, executable=clean, XLA_FLAGS="")) < 0.05
