"""The step on a mesh of all devices, beside Optax's. On a CPU it makes four of them."""

import jax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.contenders import adamw, clip_adamw, either, named
from benchmarks.interfaces import pair
from benchmarks.timing import in_turns, main, ms, ratio, table
from benchmarks.trees import SHAPES

CASES = {
    "adamw": adamw,
    "clip + adamw": clip_adamw,
    "adamw, gradtx in int8": either(adamw, named("adamw", storage="int8")),
    "lamb": named("lamb"),
}


def megabytes_per_device(run):
    return f"{sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(run.carry[1])) / 1e6:.1f}"


def sharded():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))

    def rows():
        for name, make in CASES.items():
            runs = pair(make, SHAPES["wide"], sharding=NamedSharding(mesh, P("data")))
            times = in_turns(runs, rounds=9)
            yield (
                name,
                ms(times[:, 0]),
                ms(times[:, 1]),
                f"{ratio(times):.2f}×",
                *map(megabytes_per_device, runs),
            )

    header = ["optimizer", "Optax ms", "gradtx ms", "ratio", "Optax MB/device", "gradtx MB/device"]
    table(f"Wide tree, first axes split over {mesh.size} devices", header, rows())


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main(__doc__, sharded)
