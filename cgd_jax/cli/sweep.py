"""`cgd-jax sweep`: run a grid, store it, draw it and count its outcomes."""

from pathlib import Path
from typing import Any

import jax
import xarray as xr
from absl import flags

import cgd_jax.diagonal as diagonal
from cgd_jax.cli.plot import draw, headline, result_name
from cgd_jax.cli.problem import CommandProblem, load_object, load_problem, read_grid, static_hint
from cgd_jax.sweeps.labels import count_labels
from cgd_jax.sweeps.storage import check_writable, save_result
from cgd_jax.sweeps.sweeping import sweep


def execute(options: flags.FlagValues) -> None:
    out = Path(options.out).expanduser()
    picture = out.with_name(f"{result_name(out)}.png")
    if out.suffix.lower() == ".png":
        raise ValueError(f"--out names the result file, such as {out.with_suffix('.nc')}. The map goes beside it.")
    for path in out, picture:
        check_writable(path, options.overwrite)
    grid = read_grid(options)
    problem = load_problem(options, grid)
    result = _compute(options, problem, grid)
    if jax.process_index() != 0:  # Every host holds the whole result.
        return
    config = {**options.flag_values_dict(), "settings": problem.settings}
    save_result(result, out, config=config, overwrite=options.overwrite)
    labels = result[headline(result)]
    for name, count in count_labels(labels).items():
        print(f"{name:<22}{count:>11,}{count / labels.size:>8.1%}")
    print(f"Wrote {out}")
    draw(result, headline(result), picture, {}, overwrite=options.overwrite)


def _compute(options: flags.FlagValues, problem: CommandProblem, grid: dict[str, Any]) -> xr.Dataset:
    if options.problem == "diagonal":
        if options.observe or options.static:
            raise ValueError("The diagonal problem has its own analysis, which takes no --observe or --static.")
        result = diagonal.one_sample(**problem.settings, **grid, steps=options.steps, checkpoint=options.checkpoint)
        return result.transpose(*grid, ...)
    observe = load_object(options.observe) if options.observe else problem.observe
    with static_hint():
        return sweep(problem.make_run, grid, options.steps, observe=observe, checkpoint=options.checkpoint)
