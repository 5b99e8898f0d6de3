import io
import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from cgd_jax import count_labels, load_result, save_result
from cgd_jax.cli import main
from cgd_jax.cli.axes import parse_axis
from cgd_jax.cli.options import parse

STORED = Path(__file__).parents[1] / "data" / "result_format_1.nc"
MODEL = """
import jax.numpy as jnp, optax
from cgd_jax import History, Run

def make_run(lr, width=2, curvature=4.0, nesterov=False, momentum=None):
    loss = lambda x: curvature / 2 * jnp.sum((x - 3) ** 2)
    return Run(loss, jnp.ones(width), optax.sgd(lr, momentum, nesterov))

def broken(eta):
    return {}["missing"]

OBSERVE = {"first": History(lambda run: run.params[0], every=5)}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command line in a folder that holds a user's model, and return its status and its two outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("user_model.py").write_text(MODEL)
    yield lambda line: (main(line.split()), *capsys.readouterr())
    sys.modules.pop("user_model", None)


def answers(output):
    return {line[:15].strip(): line[15:] for line in output.splitlines() if line[0] != " "}


def test_sweep_counts_stores_and_draws_and_overwrites_nothing(command):
    line = "sweep --problem=sphere --axis=eta=0.25,0.5,1,1.5 --set=k=0 --steps=200 --out=maps/a.nc"
    status, output, _ = command(line)
    assert status == 0
    assert output.split()[:9] == ["converged", "2", "50.0%", "periodic", "1", "25.0%", "diverged", "1", "25.0%"]
    config = json.loads(load_result("maps/a.nc").attrs["config"])
    assert (config["steps"], config["settings"]) == (200, {"k": 0, "center": 0.0, "optimizer": "cgd"})
    assert Path("maps/a.png").read_bytes().startswith(b"\x89PNG")

    status, _, error = command(line.replace("0.25,", ""))
    assert (status, load_result("maps/a.nc").sizes["eta"]) == (1, 4)
    assert "exists" in error
    assert command(line.replace("0.25,", "") + " --overwrite")[0] == 0
    assert load_result("maps/a.nc").sizes["eta"] == 3


def test_a_users_function_is_swept_with_observers_and_a_checkpoint(command):
    line = (
        "sweep --problem=user_model:make_run --axis=lr=log:0.0625:0.25:3 --axis=width=3 --static=width --steps=10 "
        "--observe=user_model.py:OBSERVE --checkpoint=progress --overwrite"
    )
    assert command(line)[0] == 0
    first = load_result("sweep.nc")["first"].sel(width=3, step=5)
    np.testing.assert_allclose(first, 3 - 2 * np.array([0.75, 0.5, 0]) ** 5, rtol=1e-6)
    assert command("plot sweep.nc --variable=first")[1] == "Wrote sweep_first.png, for width = 3\n"
    status, _, error = command(line + " --set=curvature=5.0")
    assert status == 1
    assert "checkpoint" in error


def test_counts_and_file_names_are_read_as_people_type_them(command):
    Path("seen.py").write_text("OBSERVE = {'val/loss': lambda run: run.loss_fn(run.params)}")
    for name in "run_0.1", "run_0.2":
        assert (
            command(f"sweep --problem=ellipse --axis=eta=0.1,1 --steps=1e2 --observe=seen.py:OBSERVE --out={name}")[0]
            == 0
        )
    assert command("plot run_0.1 --variable=val/loss")[0] == 0
    assert {path.name for path in Path().glob("*.png")} == {"run_0.1.png", "run_0.2.png", "run_0.1_val_loss.png"}
    assert load_result("run_0.1").attrs["max_steps"] == 100
    assert command("sweep --problem=ellipse --axis=eta=0.1 --steps=2.5")[0] == 2


def test_a_console_without_greek_letters_gets_the_whole_output(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["sweep", "--problem=ellipse", "--axis=eta=0.1,1", "--out=η.nc"]) == 0
    console.seek(0)
    assert "Wrote \\u03b7.png" in console.read()


def test_boundary_prints_and_stores_the_brackets(command):
    line = "boundary --problem=user_model:make_run --find=lr=0.01:2 --axis=curvature=2,4 --passes=bounded --steps=1e5"
    status, output, _ = command(line)
    assert status == 0
    assert "curvature" in output
    np.testing.assert_allclose(load_result("boundary.nc").high, [1, 0.5], rtol=2e-3)
    assert command("plot boundary.nc")[0] == 0
    assert "NAME=LOW:HIGH" in command("boundary --problem=ellipse --find=eta=1 --overwrite")[2]


def test_the_diagonal_problem_is_mapped_by_regime(command):
    assert command("sweep --problem=diagonal --axis=eta=0.3,1.1,2.5 --steps=2000")[0] == 0
    assert count_labels(load_result("sweep.nc").regime) == {"gf": 1, "eos_sustained": 1, "diverged": 1}


@pytest.mark.full
def test_the_digits_problem_records_held_out_accuracy(command):
    assert command("sweep --problem=digits --axis=k=0,1 --set=eta=0.5 --steps=100")[0] == 0
    result = load_result("sweep.nc")
    assert result.held_out_accuracy.sel(k=0) > 0.9
    assert count_labels(result.outcome.sel(k=1)) == {"diverged": 1}


def test_a_result_stored_in_format_1_still_loads_and_draws(command):
    stored = load_result(STORED)
    assert stored.outcome.dims == ("eta", "k")
    assert [count_labels(stored.outcome.sel(eta=eta, k=0)) for eta in (0.25, 1, 1.5)] == [
        {"converged": 1},
        {"periodic": 1},
        {"diverged": 1},
    ]
    assert stored.loss.sel(eta=1, k=0) == 2
    assert json.loads(stored.attrs["config"])["problem"] == "sphere"
    save_result(stored, "old.nc")
    assert load_result("old.nc").attrs == stored.attrs
    assert command("plot old.nc")[1] == "Wrote old_outcome.png\n"
    assert command("plot old.nc --variable=loss --log --select=k=0.1 --out=a.svg")[1] == "Wrote a.svg, for k = 0.1\n"
    assert "<svg" in Path("a.svg").read_text()
    assert "The nearest is 0.1" in command("plot old.nc --select=k=0.09")[2]
    assert "It has outcome, steps, loss" in command("plot old.nc --variable=los")[2]


@pytest.mark.full
def test_stability_of_a_built_in_problem_gives_the_known_answers(command):
    found = answers(command("stability --problem=ellipse --set=eta=0.6")[1])
    assert (found["sharpness"], found["critical rate"]) == ("4", "0.5")
    assert found["verdict"].startswith("unstable")
    assert found["gains"].startswith("k1 = 0, k2 = 0.83333")
    found = answers(command("stability --problem=ellipse --set=eta=0.6 --set=k=0.8")[1])
    assert float(found["critical rate"]) == pytest.approx(2 / 3.2, rel=1e-5)
    assert found["verdict"].startswith("asymptotically_stable")


@pytest.mark.full
@pytest.mark.parametrize(
    ("at", "verdict"),
    [("end", "asymptotically_stable"), ("start", "not_an_equilibrium")],
)
def test_stability_of_a_users_run_is_judged_at_the_point_asked_for(command, at, verdict):
    line = f"stability --problem=user_model.py:make_run --rate_name=lr --set=lr=0.6 --set=momentum=0.5 --at={at}"
    found = answers(command(line)[1])
    assert float(found["critical rate"]) == pytest.approx(2 * 1.5 / 4, rel=1e-5)
    assert found["verdict"].startswith(verdict)


@pytest.mark.full
def test_stability_examines_the_minimum_that_the_run_reaches_or_else_finds_one(command):
    assert 1.1 * float(answers(command("stability --problem=diagonal")[1])["sharpness"]) == pytest.approx(1.988, 1e-3)
    found = answers(command("stability --problem=user_model:make_run --set=lr=0.6")[1])
    assert found["point"].startswith("where L-BFGS stops, from the start")
    assert found["verdict"].startswith("unstable")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("swep", "must be one of sweep, plot, stability"),
        ("sweep --problem=sphere --axis=eta=1 --stpes=5", "Did you mean --steps?"),
        ("sweep --problem=sphere --axis=eta=1 --steps=many", "--steps=many"),
        ("sweep --problem=sphere --axis=eta=1 --steps=0", "--steps=0"),
        ("sweep --problem=sphere --axis=eta=1, 2", "Unexpected '2'"),
        ("sweep --problem=sphere", "needs --axis"),
        ("sweep --flagfile=absent.cfg", "absent.cfg"),
        ("sweep --problem=spere --axis=eta=1", "ellipse, sphere"),
        ("sweep --problem=sphere --axis=lr=1", "no setting 'lr'. It takes eta, k"),
        ("sweep --problem=sphere --axis=eta", "NAME=VALUE"),
        ("sweep --problem=sphere --axis=eta=1 --set=eta=1", "both as an axis and with --set"),
        ("sweep --problem=sphere --axis=eta=lin:0:1", "lin:START:STOP:COUNT"),
        ("sweep --problem=sphere --axis=eta=lin:0:1:0.1", "whole COUNT"),
        ("sweep --problem=sphere --axis=eta=log:0:1:5", "cannot reach or cross zero"),
        ("sweep --problem=sphere --axis=eta=0,05", "cannot read '05'"),
        ("sweep --problem=sphere --axis=eta=0.1;0.2", "put commas between"),
        ("sweep --problem=sphere --axis=eta=0.1,O.2", "mixes numbers"),
        ("sweep --problem=sphere --axis=eta=nan", "must be finite"),
        ("sweep --problem=sphere --axis=eta=1 --set=optimizer=adam", "sgd, cgd or stabilize"),
        ("sweep --problem=sphere --axis=eta=1 --out=user_model.py/a.nc", "is a file"),
        ("sweep --problem=sphere --axis=eta=lin:0:1:1e6 --axis=k=lin:0:1:1e6 --axis=center=lin:0:1:1e6", "too large"),
        ("sweep --problem=sphere --axis=eta=lin:0:1:1e12", "whole COUNT from 1 to"),
        ("sweep --problem=absent:f --axis=eta=1", "No module named 'absent'"),
        ("sweep --problem=user_model:absent --axis=eta=1", "user_model has no 'absent'"),
        ("sweep --problem=user_model:make_run --axis=curvature=1", "needs a value for lr"),
        ("sweep --problem=user_model:make_run --axis=width=1,2 --set=lr=0.1", "--static"),
        ("sweep --problem=user_model:broken --axis=eta=1", "KeyError at "),
        ("stability --problem=user_model:make_run --set=lr=0.1 --rate_name=rate", "no setting 'rate'"),
        ("plot absent.nc", "absent.nc"),
        ("plot user_model.py", "not a NetCDF-4 file"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(command, line, cause):
    status, output, error = command(line)
    assert status in (1, 2)
    assert (output, error.count("\n")) == ("", 1)
    assert cause in error
    assert {path.name for path in Path().iterdir()} <= {"user_model.py", "__pycache__"}


def test_a_traceback_is_there_for_the_asking(command):
    with pytest.raises(KeyError):
        command("sweep --problem=user_model:broken --axis=eta=1 --traceback")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("lin:0:1:3", [0.0, 0.5, 1.0]),
        ("log:1e-2:1:3", [0.01, 0.1, 1.0]),
        ("[0, 1, 2]", [0, 1, 2]),
        ("sgd,cgd", ["sgd", "cgd"]),
        ("true,False", [True, False]),
    ],
)
def test_an_axis_keeps_the_type_that_was_typed(text, values):
    axis = np.asarray(parse_axis("a", text))
    assert axis.tolist() == pytest.approx(values)
    assert axis.dtype == np.asarray(values).dtype


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_flag_file_is_read_as_people_type_it(tmp_path, encoding, newline):
    text = r"""
        --problem sphere   # the paper's
        # A comment, then an empty line

        --axis="eta=0.1, 0.2" --axis k=-1,0 \
        --steps = 7
        --out=C:\résultats\run #2.nc
        --checkpoint='my #1 folder'
        --overwrite # again
        """.replace("run #2", "run#2 b")
    (tmp_path / "a.cfg").write_text(textwrap.dedent(text).lstrip(), encoding=encoding, newline=newline)
    options = parse("sweep", ["--flagfile", str(tmp_path / "a.cfg"), "--axis=center=1"])
    assert (options.problem, options.steps, options.overwrite) == ("sphere", 7, True)
    assert options.axis == ["eta=0.1, 0.2", "k=-1,0", "center=1"]
    assert (options.out, options.checkpoint) == (r"C:\résultats\run#2 b.nc", "my #1 folder")


def test_a_bad_flag_file_is_refused_with_the_place(command):
    Path("a.cfg").write_text("--steps=5\nproblem: sphere\n")
    Path("b.cfg").write_text("--flagfile=b.cfg")
    Path("c.cfg").write_text("--steps=5", encoding="utf-16")
    assert "a.cfg, line 2" in command("sweep --flagfile=a.cfg")[2]
    assert "includes itself" in command("sweep --flagfile=b.cfg")[2]
    assert "Save it as UTF-8" in command("sweep --flagfile=c.cfg")[2]


def test_help_lists_the_commands_and_their_flags(command):
    assert all(name in command("--help")[1] for name in ("sweep", "plot", "stability"))
    assert all(flag in command("sweep --help")[1] for flag in ("--axis", "--checkpoint", "--flagfile"))


@pytest.mark.full
def test_the_installed_command_computes_in_float64_on_request(tmp_path):
    line = "sweep --problem=sphere --axis=eta=0.995 --set=k=0.2 --steps=10 --float64"
    command = shutil.which("cgd-jax", path=Path(sys.executable).parent) or "cgd-jax"
    subprocess.run([command, *line.split()], cwd=tmp_path, check=True)
    theta = 1.0
    for _ in range(10):
        theta -= 0.995 * (2 * theta - 0.2 * theta**2 - 0.2 * theta)
    assert load_result(tmp_path / "sweep.nc").loss.item() == pytest.approx(2 * theta**2, rel=1e-12)
