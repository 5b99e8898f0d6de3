"""`cgd-jax boundary`: bracket the value of one setting at which runs begin to fail."""

from pathlib import Path

import jax
from absl import flags

from cgd_jax.cli.axes import by_name, parse_value
from cgd_jax.cli.problem import load_object, load_problem, read_grid, static_hint
from cgd_jax.sweeps.boundary import find_boundary
from cgd_jax.sweeps.labels import label_meanings
from cgd_jax.sweeps.storage import check_writable, save_result


def execute(options: flags.FlagValues) -> None:
    out = Path(options.out).expanduser()
    check_writable(out, options.overwrite)
    ((name, text),) = by_name("find", [options.find]).items()
    bounds = tuple(parse_value(name, bound.strip()) for bound in text.split(":"))
    if len(bounds) != 2 or any(isinstance(bound, str | bool) for bound in bounds):
        raise ValueError(f"--find takes NAME=LOW:HIGH, got {options.find!r}.")
    grid = read_grid(options)
    problem = load_problem(options, [name, *grid])
    with static_hint():
        result = find_boundary(
            problem.make_run,
            name,
            bounds,
            options.steps,
            grid=grid,
            passes=load_object(options.passes) if ":" in options.passes else options.passes,
            observe=load_object(options.observe) if options.observe else problem.observe,
            tol=options.tol,
        )
    if jax.process_index() != 0:  # Every host holds the whole result.
        return
    config = {**options.flag_values_dict(), "settings": problem.settings}
    save_result(result, out, config=config, overwrite=options.overwrite)
    table = (result if grid else result.expand_dims(setting=[name])).to_dataframe()
    table["failure"] = table["failure"].map(label_meanings(result["failure"])).where(table["low"].notna(), "")
    print(table.to_string(max_rows=40))
    print(f"Wrote {out}")
