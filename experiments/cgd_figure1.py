"""The controller paper's Figure 1: gradient descent and `cgd` on the ellipse, at the critical rate."""

import output
from absl import app, flags
from toy_descents import descents, draw_losses, draw_paths, print_final_losses

from cgd_jax import plots
from cgd_jax.cli.counts import define_count
from cgd_jax.problems import TOY_PROBLEMS

ELLIPSE = TOY_PROBLEMS["ellipse"]
ETA = flags.DEFINE_float("eta", ELLIPSE.learning_rate, "The learning rate.")
GAIN = flags.DEFINE_float("gain", 0.01, "k1 and k2.")
STEPS = define_count("steps", 100, "The steps of each run.")


def main(_: list[str]) -> None:
    runs = descents(ELLIPSE, [ETA.value], [GAIN.value], STEPS.value).isel(eta=0)
    figure, (left, right) = plots.subplots(1, 2)
    draw_paths(ELLIPSE, runs, left)
    draw_losses(runs.loss, right)
    right.set_yscale("linear")
    title = f"{ELLIPSE.formula}, η = {ETA.value:g}"
    figure.suptitle(title)
    print_final_losses(title, runs.loss)
    output.save("cgd_figure1", figure, runs)


if __name__ == "__main__":
    app.run(main)
