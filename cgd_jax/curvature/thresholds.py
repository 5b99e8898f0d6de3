"""The sharpness above which each common optimiser is unstable."""

from typing import Any

import numpy as np

from cgd_jax._core.jax_internals import is_traced

# For each optax name, its default β and whether it is an average (weights summing to 1) or a sum.
_MOMENTA = {"sgd": (0.0, False), "rmsprop": (0.0, False), "adam": (0.9, True), "adamw": (0.9, True)}


def stability_threshold(
    optimizer: str, learning_rate: Any, *, momentum: Any = None, nesterov: bool = False, weight_decay: Any = None
) -> Any:
    """The sharpness at which an optimiser starts to diverge on a quadratic.

        sgd, rmsprop    2(1 + β)/η
        adam            2(1 + β)/((1 − β)η)
        adamw           Adam's, times 1 − η·weight_decay/2

    Nesterov momentum divides each by 1 + 2β. For "sgd", compare it with `sharpness`. For the others,
    compare it with `preconditioned_sharpness`: it is the threshold with the preconditioner held fixed.
    For any other optimiser, use `diagnose`, which needs no name.

    Args:
        optimizer: The optax function's name: "sgd", "rmsprop", "adam" or "adamw".
        learning_rate: η, a number or an array.
        momentum: β, which Adam calls `b1`. The default is optax's: 0.9 for Adam and AdamW, otherwise 0.
        nesterov: As in optax. `optax.nadam` is "adam" with this set.
        weight_decay: For "adamw" alone. The default is optax's, 1e-4.

    Example:
        >>> import cgd_jax
        >>> print(f"{cgd_jax.stability_threshold('sgd', 0.1):.0f}, {cgd_jax.stability_threshold('adam', 0.1):.0f}")
        20, 380
    """
    if not isinstance(optimizer, str) or optimizer not in _MOMENTA:
        given = repr(optimizer) if isinstance(optimizer, str) else f"a {type(optimizer).__name__}"
        raise ValueError(f"optimizer must be one of the names {list(_MOMENTA)}, got {given}.")
    if weight_decay is not None and optimizer != "adamw":
        raise ValueError(f'weight_decay applies to "adamw" alone, not to {optimizer!r}.')
    default, averaged = _MOMENTA[optimizer]
    beta = default if momentum is None else momentum
    if not is_traced(learning_rate) and (callable(learning_rate) or not np.all(learning_rate > 0)):
        raise ValueError(f"learning_rate must be a positive number or array, got {learning_rate}.")
    if not is_traced(beta) and not np.all((beta >= 0) & (beta < 1)):
        raise ValueError(f"momentum must be at least 0 and below 1, got {beta}.")
    if weight_decay is None:
        weight_decay = 1e-4 if optimizer == "adamw" else 0.0
    # At the threshold the gradient changes sign at every step. This is the momentum's gain on such a signal.
    gain = 1 / (1 + beta)
    if averaged:
        gain = gain * (1 - beta)
    if nesterov:
        gain = gain * (1 + 2 * beta)
    return (2 / learning_rate - weight_decay) / gain
