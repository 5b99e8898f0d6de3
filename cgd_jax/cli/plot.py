"""`cgd-jax plot`: redraw a stored result."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import xarray as xr
from absl import flags

import cgd_jax.plots as plots
from cgd_jax.cli.axes import by_name, parse_value
from cgd_jax.plots.style import literal
from cgd_jax.sweeps.storage import load_result


def execute(options: flags.FlagValues) -> None:
    source = Path(options.result)
    result = load_result(source)
    name = options.variable or headline(result)
    if name not in result.data_vars:
        raise ValueError(f"{source} has no variable {name!r}. It has {', '.join(map(str, result.data_vars))}.")
    out = Path(options.out or source.with_name(re.sub(r'[/\\:*?"<>|]', "_", f"{result_name(source)}_{name}.png")))
    chosen = by_name("select", options.select)
    draw(result, name, out, chosen, log=options.log, bifurcation=options.bifurcation, overwrite=options.overwrite)


def result_name(path: Path) -> str:
    """A result file's name without its extension. In `run_0.1`, what follows the dot is none."""
    return path.stem if path.suffix.lower() in (".nc", ".nc4", ".netcdf", ".h5", ".hdf5") else path.name


def headline(result: xr.Dataset) -> str:
    """The variable that a reader wants first."""
    return str(next(name for name in ("regime", "outcome", "loss", "high", *result.data_vars) if name in result))


def draw(
    result: xr.Dataset,
    name: str,
    out: Path,
    chosen: Mapping[str, str],
    *,
    overwrite: bool,
    log: bool = False,
    bifurcation: bool = False,
) -> None:
    """Write the picture that suits the variable. Axes that do not fit are held at their first value."""
    array = result[name]
    held = {dim: _position(array, dim, text) for dim, text in chosen.items()}
    free = [str(dim) for dim in array.dims if dim not in held]
    free.sort(key=lambda dim: (array.sizes[dim] == 1, dim != "step"))
    held |= {dim: 0 for dim in free[1:] if dim in free[2:] or array.sizes[dim] == 1}
    title = ", ".join(f"{literal(dim)} = {literal(array[dim].values[index].item())}" for dim, index in held.items())
    array = array.isel(held)

    plt.switch_backend("agg")
    if bifurcation:
        ax = plots.bifurcation(array)
    elif name in ("low", "high") and "crossings" in result:
        ax = plots.brackets(result.isel(held))
    elif "flag_meanings" in array.attrs:
        ax = plots.label_map(result.isel(held) if name == "outcome" else array)
    elif "step" in array.dims or array.ndim == 1:
        ax = plots.curves(array, x="step" if "step" in array.dims else str(array.dims[0]), log=log)
    else:
        ax = plots.value_map(array, log=log)
    ax.set_title(title)
    figure = plt.gcf()
    plots.save_figure(figure, out, overwrite=overwrite)
    plt.close(figure)
    print(f"Wrote {out}" + (f", for {title}" if held else ""))


def _position(array: xr.DataArray, dim: str, text: str) -> int:
    if dim not in array.dims:
        raise ValueError(f"{array.name} has no axis {dim!r}. It has {', '.join(map(str, array.dims))}.")
    values = array[dim].values.tolist()
    wanted = text if isinstance(values[0], str) else parse_value(dim, text)
    if wanted in values:
        return values.index(wanted)
    if isinstance(values[0], str | bool) or isinstance(wanted, str):
        raise ValueError(f"{dim} has no value {text!r}. Its first values are {values[:8]}.")
    nearest = min(values, key=lambda value: abs(value - wanted))
    # Six digits, as titles and ticks show, are enough to name a value.
    if isinstance(nearest, int) or not math.isclose(nearest, wanted, rel_tol=1e-5, abs_tol=1e-15):
        raise ValueError(f"{dim} has no value {text}. The nearest is {literal(nearest)}.")
    return values.index(nearest)
