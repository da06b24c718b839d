"""The demo, and every example in the README, the docs and the docstrings."""

import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import gradtx
from gradtx import demo

TOP = Path(__file__).parent.parent
PAGES = [
    page
    for page in [TOP / "README.md", *sorted(TOP.glob("docs/*.md"))]
    if "```python" in page.read_text()
]
DOCUMENTED = [name for name in gradtx.__all__ if ">>>" in (getattr(gradtx, name).__doc__ or "")]


def test_demo_reaches_97_percent_and_saves_the_curves(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo.main()
    accuracy = dict(re.findall(r"^(\w+) .* ([\d.]+)%", capsys.readouterr().out, re.MULTILINE))
    assert list(accuracy) == ["SGD", "Momentum", "RMSProp", "Adam"]
    assert float(accuracy["Adam"]) >= 97
    assert (tmp_path / "gradtx_demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_examples_give_what_they_show(name):
    names = {"gradtx": gradtx, "jax": jax, "jnp": jnp}
    example = doctest.DocTestParser().get_doctest(
        getattr(gradtx, name).__doc__, names, name, None, 0
    )
    assert doctest.DocTestRunner().run(example).failed == 0
