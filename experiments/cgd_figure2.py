"""The controller paper's Figure 2: paths on three loss surfaces, and their loss curves, at three gains."""

import output
import xarray as xr
from absl import app, flags
from toy_descents import descents, draw_losses, draw_paths, print_final_losses

from cgd_jax import plots
from cgd_jax.cli.counts import define_count
from cgd_jax.problems import TOY_PROBLEMS

ETAS = {
    name: flags.DEFINE_float(f"{name}_eta", problem.learning_rate, f"The learning rate on {problem.formula}.")
    for name, problem in TOY_PROBLEMS.items()
}
GAINS = flags.DEFINE_multi_float("gain", [0.05, 0.1, 0.2], "k1 and k2")
STEPS = define_count("steps", 100, "The steps of each run.")


def main(_: list[str]) -> None:
    figure, (top, bottom) = plots.subplots(2, len(TOY_PROBLEMS), size=(4.0, 3.5))
    figure.set_layout_engine("constrained", rect=(0, 0, 0.98, 1))  # the layout overlooks a 3-D axis's label
    results = []
    for (name, problem), flat, curves in zip(TOY_PROBLEMS.items(), top, bottom, strict=True):
        runs = descents(problem, [ETAS[name].value], GAINS.value, STEPS.value).isel(eta=0)
        title = f"{problem.formula}, η = {ETAS[name].value:g}"
        surface = figure.add_subplot(flat.get_subplotspec(), projection="3d", title=title)
        flat.remove()
        draw_paths(problem, runs, surface)
        draw_losses(runs.loss, curves, legend=not results)
        print_final_losses(title, runs.loss)
        results.append(runs.assign_coords(problem=name))
    output.save("cgd_figure2", figure, xr.concat(results, "problem", coords=["eta"]))


if __name__ == "__main__":
    app.run(main)
