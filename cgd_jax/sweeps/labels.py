"""Labels in results: small integers that carry their own meanings, as the CF conventions have it.

In memory they are a `LabelArray`, so that `result.outcome == "converged"` means what it says. An array of words
would do that too, but would take fifty times the memory, and would not compare with `Outcome.converged`.
"""

import dataclasses
import enum
import textwrap
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import xarray as xr

# These only pick or arrange entries, so what they return is labels again.
_KEEP_MEANING = {
    *("concatenate", "stack", "pad", "where", "copy"),
    *("broadcast_to", "expand_dims", "ravel", "reshape", "squeeze"),
    *("flip", "moveaxis", "roll", "sort", "swapaxes", "transpose"),
    *("max", "min", "nanmax", "nanmin", "take", "take_along_axis"),
}
# In these, a word stands for its label.
_TAKE_WORDS = {"equal", "not_equal", "isin"}


class Label(enum.IntEnum):
    """A set of labels. Members are lower case, spelled as in `flag_meanings`."""

    @classmethod
    def attributes(cls) -> dict[str, Any]:
        """The attributes of a variable that holds these labels."""
        return {
            "flag_values": np.array(list(cls), np.int8),
            "flag_meanings": " ".join(member.name for member in cls),
        }


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LabelArray(np.lib.mixins.NDArrayOperatorsMixin):
    """An array of `codes` that also compares with their words. xarray holds it through NumPy's array protocols."""

    codes: np.ndarray
    meanings: Mapping[int, str]

    # From Python 3.12, xarray's test for an array does not see what `__getattr__` provides.
    shape = property(lambda self: self.codes.shape)
    dtype = property(lambda self: self.codes.dtype)
    real = property(lambda self: self.codes.real)
    imag = property(lambda self: self.codes.imag)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.codes, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        return self._apply(ufunc.__name__, getattr(ufunc, method), args, options)

    def __array_function__(self, function: Callable[..., Any], _: Any, args: tuple, options: dict[str, Any]) -> Any:
        return self._apply(function.__name__, function, args, options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self.codes, name)
        if not callable(attribute):
            return attribute
        return lambda *args, **options: self._apply(name, attribute, args, options)

    def __getitem__(self, index: Any) -> "LabelArray":
        return LabelArray(np.asarray(self.codes[index]), self.meanings)

    def __setitem__(self, index: Any, labels: Any) -> None:
        self.codes[index] = self._encoded(labels)

    def __len__(self) -> int:
        return len(self.codes)

    def __int__(self) -> int:
        return int(self.codes)

    def __bool__(self) -> bool:
        return bool(self.codes)

    def __repr__(self) -> str:
        return f"LabelArray({np.array2string(self.codes, formatter={'all': self._word}, prefix='LabelArray(')})"

    def _repr_inline_(self, max_width: int) -> str:
        """What xarray shows for this variable when it prints a dataset."""
        words = " ".join(map(self._word, self.codes.flat[:max_width]))
        return textwrap.shorten(words, max(max_width, 4), placeholder=" ...")

    def astype(self, dtype: Any, **options: Any) -> Any:
        """The words, if `dtype` is a string type. xarray's `where` asks for floats, which stay labels."""
        if np.dtype(dtype).kind == "U":
            return np.vectorize(self._word, otypes=[str])(self.codes)
        return LabelArray(self.codes.astype(dtype, **options), self.meanings)

    def _word(self, code: Any) -> str:
        return self.meanings.get(code, str(code))

    def _encoded(self, labels: Any) -> Any:
        """`labels` as plain numbers, with each word replaced by its code."""
        if isinstance(labels, list | tuple):
            return [self._encoded(label) for label in labels]
        values = np.asarray(labels)
        if values.dtype.kind not in "UO":
            return _plain(labels)
        codes = {word: code for code, word in self.meanings.items()}
        if unknown := [word for word in values.flat if isinstance(word, str) and word not in codes]:
            raise ValueError(f"'{unknown[0]}' is not one of these labels: {', '.join(codes)}.")
        return np.reshape([codes.get(word, word) for word in values.flat], values.shape)

    def _apply(self, name: str, function: Callable[..., Any], args: tuple, options: dict[str, Any]) -> Any:
        convert = self._encoded if name in _TAKE_WORDS else _plain
        result = function(*map(convert, args), **{key: _plain(value) for key, value in options.items()})
        if name in _KEEP_MEANING and self._shares_meanings(args) and np.asarray(result).dtype.kind in "if":
            return LabelArray(np.asarray(result), self.meanings)
        return result

    def _shares_meanings(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(self._shares_meanings, value))
        return not isinstance(value, LabelArray) or value.meanings == self.meanings


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value.codes if isinstance(value, LabelArray) else value


def with_words(result: "xr.Dataset") -> "xr.Dataset":
    """`result`, with a `LabelArray` in each variable that holds labels."""
    result = result.copy()
    for name, labels in result.data_vars.items():
        if {"flag_values", "flag_meanings"} <= labels.attrs.keys() and labels.dtype.kind in "if":
            result.variables[name].data = LabelArray(labels.values, label_meanings(labels))
    return result


def label_meanings(labels: "xr.DataArray") -> dict[int, str]:
    """The name of each value that `labels` can hold."""
    if "flag_meanings" not in labels.attrs:
        raise ValueError(f"{labels.name!r} holds no labels. Pass a result's `outcome` or `regime`.")
    values = np.atleast_1d(labels.attrs["flag_values"]).tolist()
    return dict(zip(values, labels.attrs["flag_meanings"].split(), strict=True))


def count_labels(labels: "xr.DataArray") -> dict[str, int]:
    """How many cells have each label that occurs in a result's `outcome` or `regime`."""
    counts = {name: int((labels.values == value).sum()) for value, name in label_meanings(labels).items()}
    return {name: count for name, count in counts.items() if count}
