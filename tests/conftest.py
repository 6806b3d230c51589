"""Eight virtual CPU devices, cached compilations, and seeded property tests."""

import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

from optax_fused._backends import routing

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Compiling is most of the suite's time, and XLA's older code generator takes half as long. Newer
# versions lack it, so CI checks the arithmetic under the usual one there.
if jax.__version_info__ == (0, 10, 2):
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )
# Tracing makes many objects, and few cycles.
gc.set_threshold(100_000)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent.parent / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=10,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="optimize every test's CPU code")


@pytest.fixture(autouse=True)
def compile_quickly(request, monkeypatch):
    """On a CPU, skips LLVM's passes unless a test needs them. XLA's own still run."""
    needed = request.config.getoption("--optimized") or request.node.get_closest_marker("optimized")
    skip = jax.default_backend() == "cpu" and not needed
    jax.config.update("jax_disable_most_optimizations", skip)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(skip))


@pytest.fixture
def gpu(monkeypatch):
    """Makes this machine's device a GPU, for routing."""

    def choose(kind, capability):
        monkeypatch.setattr(
            routing, "local_device", lambda: routing.Device("gpu", kind, capability)
        )
        jax.clear_caches()

    yield choose
    jax.clear_caches()
