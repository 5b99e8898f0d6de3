"""The controller paper's Figure 3: loss curves on the sphere, at rates around the critical rate of 1."""

import output
from absl import app, flags
from toy_descents import descents, draw_losses, print_final_losses

from cgd_jax import plots
from cgd_jax.cli.counts import define_count
from cgd_jax.problems import TOY_PROBLEMS

SPHERE = TOY_PROBLEMS["sphere"]
ETAS = flags.DEFINE_multi_float("eta", [0.99, 1.0, 1.01], "The learning rate of a panel")
GAINS = flags.DEFINE_multi_float("gain", [0.05, 0.1, 0.2], "k1 and k2")
STEPS = define_count("steps", 100, "The steps of each run.")


def main(_: list[str]) -> None:
    runs = descents(SPHERE, ETAS.value, GAINS.value, STEPS.value)
    figure, axes = plots.subplots(1, len(ETAS.value), sharey=True, squeeze=False)
    for i, (eta, ax) in enumerate(zip(ETAS.value, axes.flat, strict=True)):
        ax.set_title(f"{SPHERE.formula}, η = {eta:g}")
        draw_losses(runs.loss.isel(eta=i), ax, legend=i == 0)
        print_final_losses(ax.get_title(), runs.loss.isel(eta=i))
    output.save("cgd_figure3", figure, runs)


if __name__ == "__main__":
    app.run(main)
