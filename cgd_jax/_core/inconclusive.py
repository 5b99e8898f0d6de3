"""The warning that comes with a NaN, where a result has no verdict or flag of its own to explain it."""

import inspect
import warnings
from pathlib import Path

_PACKAGE = Path(__file__).parent


class InconclusiveWarning(RuntimeWarning):
    """The method could not answer, so the result is NaN or incomplete. The message gives the reason.

    To stop at one, call `warnings.simplefilter("error", cgd_jax.InconclusiveWarning)`.
    """


def warn_inconclusive(reason: str) -> None:
    """Warn at the user's line, however deep in the package this is called."""
    frames = inspect.stack(context=0)
    outside = (level for level, frame in enumerate(frames, 1) if not Path(frame.filename).is_relative_to(_PACKAGE))
    warnings.warn(reason, InconclusiveWarning, stacklevel=next(outside))
