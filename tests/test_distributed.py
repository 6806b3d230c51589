"""Two processes take the step that one takes. This file is also each worker's program."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest


def work(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

    from jax.experimental import multihost_utils
    from support import assert_same_step, draw, train

    import optax_fused as of

    tx = of.adamw(0.1, moments="float8", clip_norm=1.0)
    params = jax.device_get(draw(0, {"w": (16, 24)}, "bfloat16"))
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P(None, "x"))
    sharded = jax.device_put(params, sharding)
    state = of.set_hyperparams(tx.init(sharded), b1=0.5)
    actual = multihost_utils.process_allgather(
        train(tx, sharded, [sharded], state=state), tiled=True
    )
    state = of.set_hyperparams(tx.init(params), b1=0.5)
    assert_same_step(actual, train(tx, params, [params], state=state))
    print(f"agreed on {jax.process_count()} processes")


@pytest.mark.slow
def test_two_processes_on_loopback():
    from support import ROOT, python

    environment = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda rank: python(__file__, address, rank, **environment), (0, 1))
        assert all("agreed on 2 processes" in output for output in outputs)


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]))
