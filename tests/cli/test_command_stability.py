"""`cgd-jax stability` prints the report of `diagnose`."""

import sys

import pytest

from cgd_jax.cli import main

MODEL = """
import jax, jax.numpy as jnp, optax
from cgd_jax import Run

def make_run(eta):
    loss = lambda p, x: jnp.mean((x @ p["wide"] + 4 * x[:, 0] * p["sharp"]) ** 2) / 2
    params = {"wide": jnp.ones(3), "sharp": 1.0}
    return Run(loss, params, optax.sgd(eta), batch_fn=lambda key, _: jax.random.rademacher(key, (8, 3), float))
"""


def report(line, capsys):
    assert main(["stability", *line.split()]) == 0
    return {line[:15].strip(): line[15:] for line in capsys.readouterr().out.splitlines() if line[0] != " "}


def test_the_edge_ratio_agrees_with_the_critical_rate(capsys):
    found = report("--problem=ellipse --set=eta=0.6", capsys)
    assert (found["diagnosis"], found["critical rate"]) == ("unstable", "0.5")
    assert found["edge ratio"] == "1.2. It would be 1 at 0.833 times the rate: 0.5 in place of 0.6."


@pytest.mark.full
@pytest.mark.parametrize(("rate", "verdict"), [(0.01, "stable"), (0.2, "unstable")])
def test_a_minibatch_run_gets_its_readings_and_its_sharpest_leaf(tmp_path, monkeypatch, capsys, rate, verdict):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(MODEL)
    found = report(f"--problem={tmp_path}/model.py:make_run --set=eta={rate}", capsys)
    assert found["diagnosis"] == verdict
    assert "verdict" not in found
    assert found["critical mode"].endswith("% sharp")
    assert float(found["step ratio"]) == pytest.approx(rate * 17 / 2, rel=0.15)
