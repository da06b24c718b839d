"""What a user of the installed package relies on."""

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


def test_folders_import_only_from_those_above_them_in_the_architecture_table():
    order = re.findall(r"^\| `(_\w+)/`", (TOP / "docs/architecture.md").read_text(), re.MULTILINE)
    files = list(TOP.glob("gradtx/_*/*.py"))
    assert {file.parent.name for file in files} == {*order}
    for file in files:
        imported = re.findall(r"from gradtx\.(_\w+)", file.read_text())
        assert {*imported} <= {*order[: order.index(file.parent.name) + 1]}, file
