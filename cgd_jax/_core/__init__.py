"""What every part of the package uses: trees, precision, checks and tracing."""

from typing import Any

PyTree = Any
