"""The step on a mesh of all devices, beside Optax's. On a CPU it makes four of them."""

import jax
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from benchmarks.steps import ADAMW, clip_adamw, named, ours_or
from benchmarks.timing import Step, in_turns, main, ms, ratio, table
from benchmarks.trees import SHAPES

CASES = {
    "adamw": ADAMW,
    "clip + adamw": clip_adamw,
    "adamw, gradtx in int8": ours_or(
        lambda: ADAMW(optax), lambda: gradtx.adamw(1e-3, storage="int8")
    ),
    "lamb": named("lamb", 1e-3),
}


def megabytes_per_device(step):
    return f"{sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(step.state)) / 1e6:.1f}"


def sharded():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))

    def rows():
        for name, make in CASES.items():
            pair = [
                Step(lib, make(lib), SHAPES["wide"], sharding=NamedSharding(mesh, P("data")))
                for lib in (optax, gradtx)
            ]
            times = in_turns(pair, rounds=9)
            yield (
                name,
                ms(times[:, 0]),
                ms(times[:, 1]),
                f"{ratio(times):.2f}×",
                *map(megabytes_per_device, pair),
            )

    header = ["optimizer", "Optax ms", "gradtx ms", "ratio", "Optax MB/device", "gradtx MB/device"]
    table(f"Wide tree, first axes split over {mesh.size} devices", header, rows())


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main(__doc__, sharded)
