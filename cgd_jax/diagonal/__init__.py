"""The diagonal linear network β = w₊² − w₋² at the edge of stability: regimes, bias and closed forms."""

from cgd_jax.diagonal.analysis import analyze as analyze
from cgd_jax.diagonal.analysis import one_sample as one_sample
from cgd_jax.diagonal.interpolators import critical_rate as critical_rate
from cgd_jax.diagonal.interpolators import gradient_flow_limit as gradient_flow_limit
from cgd_jax.diagonal.interpolators import least_l1 as least_l1
from cgd_jax.diagonal.interpolators import least_l2 as least_l2
from cgd_jax.diagonal.matrix_free import sharpness as sharpness
from cgd_jax.diagonal.model import Weights as Weights
from cgd_jax.diagonal.model import make_run as make_run
from cgd_jax.diagonal.regimes import Regime as Regime
from cgd_jax.diagonal.theory import delay_slope as delay_slope
from cgd_jax.diagonal.theory import error_exponent as error_exponent
from cgd_jax.diagonal.theory import error_floor as error_floor
from cgd_jax.diagonal.theory import largest_stable_rate as largest_stable_rate
from cgd_jax.diagonal.theory import two_cycle as two_cycle
