"""The README, the pages under docs/ and the notebooks say things that run."""

import functools
import importlib
import os
import re
import runpy
import textwrap
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
by_name = {"ids": lambda path: path.relative_to(ROOT).as_posix()}


def python_of(page, without=None):
    """A page's Python blocks as one script, each on its own lines, so that a traceback points into the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^ *```python\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
        if without is None or without not in block[1]:
            script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + textwrap.dedent(block[1])
    return script


@functools.cache
def nnx_imports():
    try:
        return bool(importlib.import_module("flax.nnx"))
    except ImportError:  # flax lags behind the newest JAX.
        return False


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], **by_name)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    script = python_of(page, without=None if nnx_imports() else "nnx")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    precision = jax.config.jax_enable_x64
    try:
        exec(compile(script, page, "exec"), {"__name__": "__main__"})
    finally:
        jax.config.update("jax_enable_x64", precision)
        plt.close("all")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "BUILD.md"], **by_name)
def test_the_links_on_a_page_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_reference_is_up_to_date():
    built = runpy.run_path(str(ROOT / "tools" / "api_reference.py"))["reference"]()
    up_to_date = (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == built
    assert up_to_date, "A docstring or a signature has changed. Run `make api`."


@pytest.mark.parametrize("path", NOTEBOOKS, **by_name)
def test_a_notebook_is_stored_with_its_figures_and_no_warning(path):
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"] == []


@pytest.mark.full
@pytest.mark.parametrize("path", NOTEBOOKS, **by_name)
def test_a_notebook_runs_and_draws(path, tmp_path):
    notebook = nbformat.read(path, 4)
    if any("nnx" in cell.source for cell in notebook.cells if cell.cell_type == "code") and not nnx_imports():
        pytest.skip("flax.nnx does not import with this JAX")
    client = nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3")
    client.execute(cwd=tmp_path, env={name: value for name, value in os.environ.items() if name != "MPLBACKEND"})
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
