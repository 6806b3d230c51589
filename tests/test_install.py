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


def test_installs_from_a_wheel_and_from_git_and_trains(tmp_path):
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "venv", "--without-pip", tmp_path / "env")
    clean = tmp_path / "env" / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    for requirement in wheel, f"git+{ROOT.as_uri()}":
        python("-m", "pip", "--python", clean, "install", "--no-compile", requirement)
        assert float(python("-c", PROGRAM, cwd=tmp_path, executable=clean, XLA_FLAGS="")) < 0.05
        python("-m", "pip", "--python", clean, "uninstall", "--yes", "optax_fused")
