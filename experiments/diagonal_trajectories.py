"""Figures 1 to 3 on the diagonal network: EoS beside gradient flow, when EoS occurs, and the residual's regimes."""

import jax
import jax.numpy as jnp
import numpy as np
import output
import xarray as xr
from absl import app, flags
from matplotlib.figure import Figure

from cgd_jax import count_labels, diagonal, plots, trajectory
from cgd_jax.cli.counts import define_count

X = flags.DEFINE_float("x", 0.5, "The sample is (1, x).")
ALPHA = flags.DEFINE_float("alpha", 0.01, "The initial scale.")
STEPS = define_count("steps", 600, "The steps that are drawn.")
LABEL_STEPS = define_count("label_steps", 20_000, "The steps after which a run's regime is named.")
FIGURE1_ETAS = flags.DEFINE_list("figure1_etas", ["1.1", "0.1"], "The rates of Figure 1.")
FIGURE3_ETAS = flags.DEFINE_list("figure3_etas", ["0.3", "0.8", "0.95", "1.1", "1.95", "2.1"], "Those of Figure 3.")


def runs(etas: list[float], x: float, mu: float = 1.0, scales: tuple[float, float] = (1.0, 1.0)) -> xr.Dataset:
    """The history of one run for each rate, and its regime."""
    sample, target, histories = jnp.array([1.0, x]), jnp.array([mu]), []
    observe = {"beta": lambda run: run.params.beta, "S": lambda run: diagonal.sharpness(sample, target, run.params)}
    for eta in etas:
        run = diagonal.make_run(sample, target, eta=eta, alpha=ALPHA.value, scales=scales)
        histories.append(trajectory(run, STEPS.value, observe=observe)[0].assign_coords(eta=eta))
    data = xr.concat(histories, "eta")
    data = data.rename({data.beta.dims[-1]: "feature"}).where(data.loss < 1e6)
    result = diagonal.one_sample(x=x, mu=mu, eta=etas, alpha=ALPHA.value, scales=scales, steps=LABEL_STEPS.value)
    data["eta_sharpness"] = (data.eta * data.S).assign_attrs(long_name="η·sharpness")
    data["residual"] = (data.beta.sel(feature=0) + x * data.beta.sel(feature=1) - mu).assign_attrs(long_name="residual")
    data["regime"] = ("eta", result.regime.values, result.regime.attrs)
    data.eta.attrs["long_name"] = "η"
    return data[["loss", "beta", "eta_sharpness", "residual", "regime"]]


def describe(run: xr.Dataset) -> str:
    return f"η = {float(run.eta):g}: {next(iter(count_labels(run.regime)))}"


def summarize(run: xr.Dataset) -> str:
    sharpness = run.eta_sharpness
    return f"{describe(run)}, peak ηS {sharpness.max():.4g}, above 2 at {int((sharpness > 2).sum())} of the drawn steps"


def figure1(data: xr.Dataset) -> Figure:
    figure, (path, loss, sharpness) = plots.subplots(1, 3)
    for eta, color in zip(data.eta, plots.LINE_COLORS, strict=False):
        run = data.sel(eta=eta)
        path.plot(*run.beta.values.T, ".-", color=color, linewidth=0.2, markersize=2, label=describe(run))
        path.plot(*run.beta.values[-1], "*", color=color, markersize=13, markeredgecolor="black")
    path.axline((1, 0), (1 - X.value, 1), color="grey", linestyle=":", label="interpolators")
    path.set(xlabel="β₁", ylabel="β₂", ylim=(-0.03, 0.65))
    path.legend(fontsize="small", loc="upper right")
    plots.curves(data.loss.where(data.loss > 1e-16), loss, linewidth=0.7)
    plots.curves(data.eta_sharpness, sharpness, log=False, linewidth=0.4).axhline(2, color="black", linestyle="--")
    return figure


def figure2(settings: dict[str, xr.Dataset]) -> Figure:
    figure, rows = plots.subplots(2, len(settings), size=(3.4, 2.6), sharex=True)
    for (name, data), (loss, sharpness) in zip(settings.items(), rows.T, strict=True):
        plots.curves(data.loss.where(data.loss > 1e-20), loss, linewidth=0.6).set(title=name, xlabel="")
        loss.legend(
            loss.lines, [describe(data.sel(eta=eta)) for eta in data.eta], fontsize="x-small", loc="lower right"
        )
        plots.curves(data.eta_sharpness, sharpness, log=False, linestyle="", marker=".", markersize=2)
        sharpness.axhline(2, color="black", linestyle="--", linewidth=1)
        sharpness.set_ylim(0, 5)
        sharpness.get_legend().remove()
    return figure


def figure3(data: xr.Dataset) -> Figure:
    figure, axes = plots.subplots(1, data.sizes["eta"], size=(2.4, 2.6), sharey=True, squeeze=False)
    for eta, ax in zip(data.eta, axes[0], strict=True):
        run = data.sel(eta=eta)
        plots.curves(run.residual, ax, log=False, linewidth=0.2, marker=".", markersize=2)
        ax.set(ylim=(-1.3, 1.3), xscale="symlog", xlim=(0, STEPS.value))
        ax.set_title(describe(run), fontsize="medium")
        ax.label_outer()
    return figure


def main(_: list[str]) -> None:
    jax.config.update("jax_enable_x64", True)
    x, etas = X.value, [0.5, 0.95, 1.1, 2.1]
    first, third = (runs(list(map(float, flag.value)), x) for flag in (FIGURE1_ETAS, FIGURE3_ETAS))
    # With y = 0 the start sets the scale, so the rates are multiples of the critical one.
    critical = diagonal.critical_rate([1, x], 0, alpha=ALPHA.value, scales=(2, 1))
    settings = {
        f"x = {x:g}, y = 1": runs(etas, x),
        f"x = {x / 2:g}, y = 1": runs(etas, x / 2),
        "d = 1, y = 1": runs(etas, 0.0),  # a feature that is zero never moves
        f"x = {x:g}, y = 0": runs([round(share * critical) for share in etas], x, mu=0.0, scales=(2, 1)),
    }
    for name, data in {"Figure 1": first, **settings, "Figure 3": third}.items():
        summaries = [summarize(data.sel(eta=eta)) for eta in data.eta]
        print(f"{name}:", *summaries, sep="\n  ")
    second = xr.concat([data.assign(rate=data.eta).drop_vars("eta") for data in settings.values()], "setting")
    output.save("diagonal_figure1", figure1(first), first)
    output.save("diagonal_figure2", figure2(settings), second.assign_coords(setting=np.array(list(settings))))
    output.save("diagonal_figure3", figure3(third), third)


if __name__ == "__main__":
    app.run(main)
