"""Which leaves of real models take the matrix rule, and as what matrices."""

import io
import re

import chex
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest

import gradtx
from tests.frameworks import KEY, each_framework, import_nnx
from tests.helpers import at, random_tree, run

TOKENS = jnp.zeros((1, 5), jnp.int32)


def matrices(params, **settings):
    """What `describe` shows for each leaf that Muon orthogonalises."""
    gradtx.describe(gradtx.muon(1, **settings), params, file=(text := io.StringIO()))
    return dict(re.findall(r"^(\S*) .*orthogonalize (.*→\d+)", text.getvalue(), re.MULTILINE))


def tree_of(shapes):
    return random_tree(shapes=shapes)


class Block(nn.Module):
    bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(4, use_bias=self.bias, name="mix")(nn.RMSNorm()(x))
        y = nn.Dense(48, use_bias=self.bias)(nn.LayerNorm()(x))
        return x + nn.Dense(16, use_bias=self.bias)(y), None


class Transformer(nn.Module):
    scanned: int = 0
    bias: bool = True
    tied: bool = False

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(50, 16)
        x = embed(tokens) + self.param("pos_embedding", nn.initializers.normal(), (1, 5, 16))
        scan = {
            "variable_axes": {"params": 0},
            "split_rngs": {"params": True},
            "length": self.scanned,
        }
        x, _ = (nn.scan(Block, **scan) if self.scanned else Block)(self.bias, name="body")(x, None)
        return embed.attend(x) if self.tied else nn.Dense(50)(x)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("scanned", [0, 3, 4])  # 4 is also the number of heads and their size.
def test_linen_transformer(scanned, bias, tied):
    params = jax.eval_shape(Transformer(scanned, bias, tied).init, KEY, TOKENS)
    expected = {f"mix/{name}": "16→16" for name in ("query", "key", "value", "out")}
    expected |= {"Dense_0": "16→48", "Dense_1": "48→16"}
    stack = f"{scanned} of " if scanned else ""
    assert matrices(params) == {f"params/body/{k}/kernel": stack + v for k, v in expected.items()}


@pytest.mark.parametrize("make", [gradtx.muon, gradtx.soap, gradtx.shampoo])
def test_stacking_layers_does_not_change_their_updates(lenient, x64, make):
    body = jax.eval_shape(Transformer(2).init, KEY, TOKENS)["params"]["body"]
    shapes = jax.tree.map(lambda x: x.shape, {"mix": body["mix"], "norm": body["LayerNorm_0"]})
    params, series = tree_of(shapes), random_tree(1, steps=4, shapes=shapes)
    series = jax.tree.map(lambda x: x.at[:, 0].multiply(1e3), series)
    alone = run(make(0.1), at(params, 1), at(series, (slice(None), 1)))[0]
    chex.assert_trees_all_close(at(run(make(0.1), params, series)[0], 1), alone, atol=1e-6)


def test_linen_convolutions():
    model = nn.Sequential(
        [
            nn.Conv(8, (3, 3)),
            nn.Conv(12, (1, 5), use_bias=False),
            lambda x: x[:, 0],
            nn.Conv(6, (2,)),
            lambda x: x.reshape(1, -1),
            nn.Dense(32),
            nn.Dense(10),
        ]
    )
    found = matrices(jax.eval_shape(model.init, KEY, jnp.ones((1, 4, 4, 3)))["params"])
    expected = {0: "27→8", 1: "40→12", 3: "24→6", 5: "24→32"}
    assert found == {f"layers_{k}/kernel": v for k, v in expected.items()}


def test_nnx():
    nnx = import_nnx()

    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.attn = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
            self.norm = nnx.LayerNorm(8, rngs=rngs)
            self.mixer = nnx.Conv(8, 8, 3, use_bias=False, rngs=rngs)

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.table = nnx.Embed(30, 8, rngs=rngs)
            self.trunk = nnx.vmap(lambda key: Layer(nnx.Rngs(key)))(jax.random.split(KEY, 5))
            self.lm_head = nnx.Linear(8, 30, rngs=rngs)

    params = nnx.state(Model(nnx.Rngs(0)), nnx.Param)
    with pytest.raises(
        ValueError, match=r"^describe: .*\(5, 3, 8, 8\).*routing=\{'trunk/mixer/kernel'"
    ):
        matrices(params)
    expected = {
        f"trunk/attn/{name}/kernel": "5 of 8→8" for name in ("query", "key", "value", "out")
    }
    found = matrices(params, routing={"*/mixer": gradtx.MatrixAxes((1, 2), -1)})
    assert found == expected | {"trunk/mixer/kernel": "5 of 24→8"}


def test_haiku():
    def forward(tokens):
        x = hk.Embed(30, 8)(tokens)
        x = hk.MultiHeadAttention(2, 4, w_init=hk.initializers.RandomNormal())(x, x, x)
        x = hk.layer_stack(3)(lambda x: hk.Linear(8)(hk.LayerNorm(-1, True, True)(x)))(x)
        return hk.nets.MLP([24, 30])(hk.Conv1D(8, 3)(x))

    found = matrices(jax.eval_shape(hk.transform(forward).init, KEY, TOKENS))
    expected = {
        f"multi_head_attention/{name}/w": "8→8" for name in ("query", "key", "value", "linear")
    }
    expected |= {"__layer_stack_no_per_layer/linear/w": "3 of 8→8", "conv1_d/w": "24→8"}
    assert found == expected | {"mlp/~/linear_0/w": "8→24"}


def test_equinox():
    model = {
        "lookup": eqx.nn.Embedding(30, 8, key=KEY),
        "grid": eqx.nn.LayerNorm((5, 8)),
        "window": eqx.nn.Conv2d(3, 8, 3, key=KEY),
        "line": eqx.nn.Conv1d(8, 8, 5, use_bias=False, key=KEY),
        "mix": eqx.nn.MultiheadAttention(2, 8, key=KEY),
        "many": eqx.filter_vmap(lambda key: eqx.nn.Linear(8, 12, key=key))(
            jax.random.split(KEY, 3)
        ),
        "end": eqx.nn.MLP(12, 5, 20, 1, key=KEY),
    }
    expected = {f"mix/{name}_proj": "8→8" for name in ("query", "key", "value", "output")}
    expected |= {"window": "27→8", "line": "40→8", "many": "3 of 8→12", "end/layers/0": "12→20"}
    assert matrices(model) == {f"{name}/weight": fans for name, fans in expected.items()}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ((4, 6), {"": "4→6"}),
        ({"a": (4, 6), "b": (6, 3)}, {"a": "4→6", "b": "6→3"}),
        ({"fc1": {"w": (4, 6)}, "fc2": {"w": (6, 4)}}, {"fc1/w": "4→6"}),
        ({"fc1": {"w": (4, 4)}, "fc2": {"w": (4, 4)}}, {"fc1/w": "4→4", "fc2/w": "4→4"}),
        (
            {"body": {"w": (4, 20)}, "actor": {"w": (20, 3)}, "critic": {"w": (20, 1)}},
            {"body/w": "4→20"},
        ),
        (
            {"wte": (9, 4), "layers": {"up": (3, 4, 8), "alpha": (3, 4)}, "lm_head": (4, 9)},
            {"layers/up": "3 of 4→8"},
        ),
        (
            {
                "classifier": {
                    "mlp": {
                        f"linear_{k}": {"w": s} for k, s in enumerate([(8, 32), (32, 32), (32, 10)])
                    }
                }
            },
            {"classifier/mlp/linear_0/w": "8→32", "classifier/mlp/linear_1/w": "32→32"},
        ),
        (
            {"conv": {"w": (3, 3, 1, 8)}, "linear": {"w": (30, 10)}, "linear_1": {"w": (128, 30)}},
            {"conv/w": "9→8", "linear_1/w": "128→30"},
        ),
        (
            {"lstm": {"linear": {"w": (24, 64)}}, "linear": {"w": (16, 10)}},
            {"lstm/linear/w": "24→64"},
        ),
        ({"moe": {"experts": {"kernel": (5, 4, 8)}}}, {"moe/experts/kernel": "5 of 4→8"}),
        ({"x": {"lora_a": (8, 2), "lora_b": (2, 8)}}, {"x/lora_a": "8→2", "x/lora_b": "2→8"}),
    ],
)
def test_plain_trees(shapes, expected):
    assert matrices(tree_of(shapes)) == expected


def test_an_unsettled_leaf_is_named_and_can_be_settled_or_frozen():
    params = tree_of({"odd": (3, 4, 5), "w": (4, 4)})
    with pytest.raises(ValueError, match=r"^soap: .*\(3, 4, 5\).*routing=\{'odd': choice\}"):
        gradtx.soap(1).init(params)
    assert matrices(params, routing={"odd": "matrix", "w": "adamw"}) == {"odd": "3 of 4→5"}
    assert matrices(params, routing={"odd": "conv"})["odd"] == "12→5"
    assert gradtx.freeze(gradtx.muon(1), "odd").init(params).count == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"routing": {"w": "muon"}}, "routing must be a dict"),
        ({"routing": {"x": "adamw"}}, "'x' matches no leaf"),
        ({"routing": {"w": gradtx.MatrixAxes(0, 2)}}, r"'w', which has shape \(4, 4\)"),
        ({"routing": {"w": gradtx.MatrixAxes(1, -1)}}, "different axes"),
        ({"scaling": "rms"}, "scaling must be one of"),
        ({"ns_coeffs": (1, 2)}, "ns_coeffs must be"),
        ({"ns_steps": 0}, "ns_steps must be"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=f"^muon: .*{message}"):
        gradtx.muon(1, **settings).init(tree_of({"w": (4, 4)}))


@each_framework
@pytest.mark.parametrize("make", [gradtx.muon, gradtx.soap, gradtx.shampoo])
def test_trains_in_every_framework(train, make):
    params, _, losses = train(make(0.03), 60)
    assert losses[-1] < 0.2 * losses[0]
    assert list(matrices(params).values()) == ["4→32"]
