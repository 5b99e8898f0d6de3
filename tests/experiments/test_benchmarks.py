"""The runner fills the pages' tables, and every benchmark still runs."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "experiments" / "benchmarks"
RUNNER = runpy.run_path(str(BENCHMARKS / "run_benchmarks.py"))

PAGE = """Before
<!-- benchmark: pair --name="a b" -->
| old |
<!-- end -->
Between
<!-- benchmark: broken -->
| kept |
<!-- end -->
<!-- benchmark: pair --name="a b" -->
<!-- end -->
<!-- benchmark: silent -->
| kept |
<!-- end -->
"""
SCRIPTS = {
    "pair": "import sys; print(f'chatter\\n| {sys.argv[1:]} |\\n\\nMeasured on a test.\\n\\n| second |\\n| row |')",
    "broken": "print('| half |'); 1 / 0",
    "silent": "",
}


@pytest.fixture
def run(tmp_path):
    """Run the runner in a small project. Returns the finished process and the project's page."""
    scripts, page = tmp_path / "experiments" / "benchmarks", tmp_path / "docs" / "benchmarks" / "page.md"
    for folder in scripts, page.parent:
        folder.mkdir(parents=True)
    for name, code in SCRIPTS.items():
        (scripts / f"{name}.py").write_text(code)
    page.write_text(PAGE)
    command = [sys.executable, shutil.copy(BENCHMARKS / "run_benchmarks.py", scripts)]
    return lambda *args: (subprocess.run([*command, *args], capture_output=True, text=True), page.read_text())


def test_the_tables_of_a_command_replace_its_blocks_in_order_and_a_failure_changes_nothing(run):
    done, page = run()
    assert done.stderr.endswith("FAILED: broken; silent\n")
    expected = PAGE.replace("| old |\n", "| ['--name=a b'] |\n\nMeasured on a test.\n")
    assert page == expected.replace('" -->\n<!-- end', '" -->\n| second |\n| row |\n<!-- end')


def test_a_tiny_run_of_chosen_benchmarks_writes_nothing(run):
    done, page = run("--tiny", "p*")
    assert (done.returncode, page) == (0, PAGE)
    assert "['--name=a b', '--tiny']" in done.stdout


def test_an_unknown_benchmark_is_refused_before_any_runs(run):
    done, page = run("pair", "pear")
    assert (done.returncode, page) == (2, PAGE)
    assert "Choose from: broken, pair, silent" in done.stderr


def test_every_block_on_the_pages_is_closed():
    opened = sum(text.count("<!-- benchmark") for text in RUNNER["pages"]().values())
    assert opened == RUNNER["commands"]().total() > 0


@pytest.mark.full
@pytest.mark.parametrize("command", RUNNER["commands"]())
def test_a_benchmark_prints_its_tables_at_a_tiny_size(command):
    for table in RUNNER["tables_of"](command, tiny=True):
        assert table.count("\n|") >= 2, "The table has no rows."
