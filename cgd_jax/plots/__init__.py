"""Results in, matplotlib axes out. Nothing here computes."""

from cgd_jax.plots.edge import edge_of_stability as edge_of_stability
from cgd_jax.plots.lines import brackets as brackets
from cgd_jax.plots.lines import curves as curves
from cgd_jax.plots.maps import label_legend as label_legend
from cgd_jax.plots.maps import label_map as label_map
from cgd_jax.plots.regimes import against_prediction as against_prediction
from cgd_jax.plots.regimes import bifurcation as bifurcation
from cgd_jax.plots.regimes import boundaries as boundaries
from cgd_jax.plots.spectrum import spectral_density as spectral_density
from cgd_jax.plots.stability import eigenvalues as eigenvalues
from cgd_jax.plots.stability import stable_gains as stable_gains
from cgd_jax.plots.style import LABEL_COLORS as LABEL_COLORS
from cgd_jax.plots.style import LINE_COLORS as LINE_COLORS
from cgd_jax.plots.style import save_figure as save_figure
from cgd_jax.plots.style import subplots as subplots
from cgd_jax.plots.values import chaos_map as chaos_map
from cgd_jax.plots.values import value_map as value_map
