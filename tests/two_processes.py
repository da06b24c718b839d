"""One of two processes that train the small transformer with sharded state.

Arguments: process, port, folder, first step. From step 0 it saves a checkpoint at `SAVED` and goes
on; from `SAVED` it resumes.
"""

import functools
import sys
from pathlib import Path

import jax
import jaxlib._jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from benchmarks import tasks

SAVED, LAST = 5, 12


def main(process, port, folder, first):
    jax.config.update("jax_disable_most_optimizations", True)
    # JAX has no setting for this, and would use the address of the host's name.
    gloo = jaxlib._jax.make_gloo_tcp_collectives
    jaxlib._jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("data",), axis_types=(AxisType.Auto,))
    split = NamedSharding(mesh, P("data"))

    task, rate = tasks.text(width=64, layers=1), gradtx.warmup_constant_schedule(0, 0.02, 2)
    muon = gradtx.chain(gradtx.clip_by_global_norm(1), gradtx.muon(rate, storage="int8"))
    tx = gradtx.accumulate(muon, 2)
    params = jax.device_put(jax.device_get(task.init(0)), split)
    carry = params, jax.jit(tx.init)(params)
    layout = jax.tree.map(lambda x: x.sharding, carry)

    @jax.jit(out_shardings=(layout, None))
    def step(carry, batch):
        params, state = carry
        loss, grads = jax.value_and_grad(task.loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return (gradtx.apply_updates(params, updates), state), loss

    with ocp.StandardCheckpointer() as checkpointer:
        if first:
            carry = checkpointer.restore(folder / str(first), carry)
        for k in range(first, LAST):
            carry, loss = step(carry, jax.device_put(task.draw(np.random.default_rng(k)), split))
            print("loss", k, float(loss).hex())
            if k + 1 == SAVED:
                checkpointer.save(folder / str(SAVED), carry)
                checkpointer.wait_until_finished()
    state = jax.tree.leaves(carry[1])
    print("share", sum(x.addressable_data(0).nbytes for x in state) / sum(x.nbytes for x in state))


if __name__ == "__main__":
    process, port, folder, first = sys.argv[1:]
    main(int(process), port, Path(folder), int(first))
