"""Labels in results: small integers that carry their own meanings, as the CF conventions have it."""

import enum
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr


class Label(enum.IntEnum):
    """A set of labels. Members are lower case, spelled as in `flag_meanings`."""

    @classmethod
    def attributes(cls) -> dict[str, Any]:
        """The attributes of a variable that holds these labels."""
        return {
            "flag_values": np.array(list(cls), np.int8),
            "flag_meanings": " ".join(member.name for member in cls),
        }


def label_meanings(labels: "xr.DataArray") -> dict[int, str]:
    """The name of each value that `labels` can hold."""
    if "flag_meanings" not in labels.attrs:
        raise ValueError(f"{labels.name!r} holds no labels. Pass a result's `outcome` or `regime`.")
    values = np.asarray(labels.attrs["flag_values"]).tolist()
    return dict(zip(values, labels.attrs["flag_meanings"].split(), strict=True))


def count_labels(labels: "xr.DataArray") -> dict[str, int]:
    """How many cells have each label that occurs in a result's `outcome` or `regime`."""
    counts = {name: int((labels.values == value).sum()) for value, name in label_meanings(labels).items()}
    return {name: count for name, count in counts.items() if count}
