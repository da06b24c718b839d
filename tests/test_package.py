"""What a user of the installed package relies on."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

from mypy import api

TOP = Path(__file__).parent.parent
USER_CODE = """
import jax, jax.numpy as jnp, numpy as np
import gradtx
from gradtx.testing import check_transformation

rate = gradtx.warmup_cosine_decay_schedule(0, 1e-3, 10, 100)
adamw = gradtx.adamw(rate, b1=np.float32(0.9), mask="*/kernel", storage=jnp.int8)
tx: gradtx.Transformation = gradtx.accumulate(gradtx.chain(gradtx.clip(1), adamw), 4)
params = {"w": jnp.ones(2)}
updates, state = tx.update(params, tx.init(params), params, extra=1)
step: jax.Array = gradtx.metrics(state)["step"] + state.count
check_transformation(gradtx.muon(0.1, routing={"w": gradtx.MatrixAxes(0, 1)}))
gradtx.adam("1e-3")  # type: ignore[arg-type]
gradtx.adam(1e-3, beta=0.9)  # type: ignore[call-arg]
"""


def test_import_needs_only_the_runtime_dependencies():
    code = "import sys, gradtx.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=TOP, text=True).split()
    assert "gradtx" in loaded
    assert not {"flax", "haiku", "equinox", "orbax", "sklearn", "matplotlib", "tqdm"} & {*loaded}


def test_a_users_code_type_checks_and_mistakes_do_not(tmp_path):
    (script := tmp_path / "train.py").write_text(USER_CODE)
    report, errors, status = api.run(["--config-file", str(TOP / "pyproject.toml"), str(script)])
    assert status == 0, report + errors


def imports():
    """The modules of the package that each of its modules imports."""
    files = {
        ".".join(x.relative_to(TOP).with_suffix("").parts): x for x in TOP.glob("gradtx/_*/*.py")
    }
    files["gradtx._cpu"], found = TOP / "gradtx/_cpu.py", {}
    for name, file in files.items():
        nodes = [x for x in ast.walk(ast.parse(file.read_text())) if isinstance(x, ast.ImportFrom)]
        named = {y for x in nodes for y in (x.module, *(f"{x.module}.{a.name}" for a in x.names))}
        found[name] = named & files.keys()
    return found


def test_imports_follow_the_architecture_table_and_have_no_cycle():
    text = (TOP / "docs/architecture.md").read_text()
    order, graph = re.findall(r"^\| `(_\w+)(?:/|\.py)`", text, re.MULTILINE), imports()
    assert {name.split(".")[1] for name in graph} == {*order}
    for name in graphlib.TopologicalSorter(graph).static_order():
        depths = [order.index(module.split(".")[1]) for module in (name, *graph[name])]
        assert depths[0] == max(depths), name


def test_built_in_stages_are_made_by_the_public_forms():
    makers = [x.name for x in TOP.glob("gradtx/**/*.py") if re.search(r"\bStage\(", x.read_text())]
    assert sorted(makers) == ["ends.py", "lift.py", "pairs.py", "selection.py"]
