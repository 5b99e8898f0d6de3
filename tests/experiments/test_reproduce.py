import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cgd_jax import load_result

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def run(*command):
    return subprocess.run([sys.executable, *command], capture_output=True, encoding="utf-8")


@pytest.mark.full
def test_an_experiment_stores_its_figure_data_and_flags_and_keeps_them_from_other_flags(tmp_path):
    done = run(EXPERIMENTS / "reproduce.py", "--only=cgd_figure3", f"--out_dir={tmp_path}")
    assert done.returncode == 0, done.stdout
    refused = run(EXPERIMENTS / "cgd_figure3.py", "--steps=3e0", "--eta=1", f"--out_dir={tmp_path}")
    assert refused.returncode == 1
    assert "pass --overwrite" in refused.stderr

    result = load_result(tmp_path / "cgd_figure3.nc")
    np.testing.assert_allclose(result.loss.sel(eta=1.01, step=100), [105.0, 3.573e-3, 7.205e-8, 4.122e-18], rtol=5e-4)
    assert json.loads(result.attrs["config"]) == {"eta": [0.99, 1.0, 1.01], "gain": [0.05, 0.1, 0.2], "steps": 100}
    assert (tmp_path / "cgd_figure3.png").read_bytes().startswith(b"\x89PNG")


def test_one_failing_script_fails_the_whole_and_the_others_still_run(tmp_path):
    runner = shutil.copy(EXPERIMENTS / "reproduce.py", tmp_path)
    (tmp_path / "bad.py").write_text("from absl import app; app.run(lambda _: 1 / 0, ['bad'])")
    (tmp_path / "good.py").write_text("from absl import app; app.run(lambda _: print('it ran'), ['good'])")
    (tmp_path / "shared.py").write_text("raise SystemExit('not a script')")
    done = run(runner)
    assert (done.returncode, done.stderr) == (1, "FAILED: bad\n")
    assert "ZeroDivisionError" in done.stdout
    assert "it ran" in done.stdout


def test_full_gives_a_script_its_longer_settings_and_a_folder_of_their_own(tmp_path):
    runner = shutil.copy(EXPERIMENTS / "reproduce.py", tmp_path)
    (tmp_path / "stabilize_rates.py").write_text("import sys; print(*sys.argv[1:])  # app.run(")
    assert "--out_dir=results --overwrite=False\n" in run(runner).stdout
    assert "--out_dir=results/full --overwrite=False --steps=4000\n" in run(runner, "--full").stdout


def test_the_manual_lists_every_experiment():
    page = (EXPERIMENTS.parent / "docs" / "experiments.md").read_text(encoding="utf-8")
    scripts = [path.stem for path in EXPERIMENTS.glob("*.py") if "app.run(" in path.read_text(encoding="utf-8")]
    assert [name for name in scripts if f"| `{name}` |" not in page] == ["reproduce"]
