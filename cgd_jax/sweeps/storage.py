"""Results on disk: NetCDF files that plain xarray opens, written whole or not at all."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import urllib.parse
import uuid
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cgd_jax._core.version import __version__
from cgd_jax.sweeps.labels import with_words

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]

_ILLEGAL_NAME = re.compile(r"[/\0]|^\.?$|^%")  # HDF5 reads these as paths, and % marks an escaped name.


def save_result(
    result: "xr.Dataset", path: PathLike, *, config: Mapping[str, Any] | None = None, overwrite: bool = False
) -> None:
    """Write a result as NetCDF. The file appears complete or not at all, even if the process is killed.

    It gains the attributes `format_version`, and `config` and `library_versions` as JSON. A result that
    came from `load_result` keeps the configuration and versions that produced it. NetCDF has no 16-bit
    floats or Python objects, so those are stored as float32 and as text. A name such as `val/loss` is stored
    as `%val%2Floss`, and `load_result` restores it.

    Args:
        result: The dataset from `sweep`, `trajectory` or the diagonal analysis.
        path: The file to write. Missing folders are made.
        config: Whatever settings are needed to run it again.
        overwrite: Replace an existing file. Without it, an existing file is a `FileExistsError`.

    Example:
        >>> import json, tempfile, optax, cgd_jax
        >>> history, _ = cgd_jax.trajectory(cgd_jax.Run(lambda x: x**2, 1.0, optax.sgd(0.25)), steps=2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     cgd_jax.save_result(history, f"{folder}/run.nc", config={"eta": 0.25})
        ...     stored = cgd_jax.load_result(f"{folder}/run.nc")
        >>> stored.loss.values.tolist(), json.loads(stored.attrs["config"])
        ([1.0, 0.25, 0.0625], {'eta': 0.25})
    """
    import xarray as xr

    if not isinstance(result, xr.Dataset):
        raise TypeError(f"result must be an xarray.Dataset, got {type(result).__name__}.")
    stored = xr.Dataset(
        {name: _stored_variable(result.variables[name]) for name in result.data_vars},
        {name: _stored_variable(result.variables[name]) for name in result.coords},
        {"config": "{}", "library_versions": to_json(library_versions()), **result.attrs},
    )
    stored.attrs["format_version"] = FORMAT_VERSION
    names = {*map(str, stored.variables), *map(str, stored.dims)}
    if escaped := {name: _escape(name) for name in names if _ILLEGAL_NAME.search(name)}:
        stored = stored.rename(escaped).assign_attrs(original_names=to_json({new: old for old, new in escaped.items()}))
    if config is not None:
        stored.attrs["config"] = to_json(config)
    with atomic_write(path, overwrite) as temporary:
        # HDF5 can crash the interpreter when the disk fills, so it writes to memory and Python to the disk.
        temporary.write_bytes(stored.to_netcdf(engine="h5netcdf"))


def load_result(path: PathLike) -> "xr.Dataset":
    """Read a file from `save_result` into memory. A file of another kind or a newer format is refused."""
    import xarray as xr

    with Path(path).expanduser().open("rb") as file:
        try:
            result = xr.load_dataset(file, engine="h5netcdf")
        except (OSError, ValueError) as error:
            raise ValueError(f"{path} is not a NetCDF-4 file that xarray can decode, or is damaged: {error}") from error
    version = result.attrs.get("format_version")
    if not isinstance(version, int | np.integer):
        raise ValueError(f"{path} was not written by save_result. Open it with xarray.open_dataset.")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, and this cgd_jax reads up to {FORMAT_VERSION}. Upgrade it.")
    original_names = json.loads(result.attrs.pop("original_names", "{}"))
    return with_words(result.rename(original_names))


@contextlib.contextmanager
def atomic_write(path: PathLike, overwrite: bool = False) -> Generator[Path]:
    """Yield a temporary path with the same suffix. If the block ends without error, that file becomes `path`."""
    path = Path(path).expanduser()
    check_writable(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if overwrite:
            temporary.replace(path)
        else:
            _publish_new(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def check_writable(path: Path, overwrite: bool) -> None:
    """Raise what writing `path` would raise, so that a caller can find out before its long computation."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another path, or set overwrite to replace it.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise NotADirectoryError(f"Cannot write {path}: {folder} is a file.")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"Cannot write {path}: {folder} is read-only.")


def library_versions() -> dict[str, str]:
    """The versions of Python and of the libraries on which a result's numbers depend."""
    versions = {"python": platform.python_version(), "cgd-jax": __version__}
    for name in ("jax", "jaxlib", "optax", "numpy", "scipy", "xarray"):
        # A library that is on the path without being installed has no version.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def to_json(settings: Mapping[str, Any]) -> str:
    """Settings as JSON, with arrays as lists and other objects as text."""
    return json.dumps(_plain(settings), ensure_ascii=False)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(_plain(key)): _plain(item) for key, item in value.items()}
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        from cgd_jax._core.jax_internals import host_array  # Reading a result should not load JAX.

        value = host_array(value).tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _escape(name: str) -> str:
    return "%" + urllib.parse.quote(name, safe="")


def _publish_new(temporary: Path, path: Path) -> None:
    try:
        # Unlike a rename, a link fails if another process has made the file since we looked.
        os.link(temporary, path)
    except OSError:
        check_writable(path, overwrite=False)
        temporary.replace(path)  # The file system has no hard links: FAT, or a mounted bucket.


def storable(values: np.ndarray) -> np.ndarray:
    """`values`, with half precision widened to float32, which NetCDF can hold."""
    return values.astype(np.float32) if "float" in values.dtype.name and values.itemsize < 4 else values


def _stored_variable(variable: "xr.Variable") -> "xr.Variable":
    import xarray as xr

    values = storable(np.asarray(variable.values))
    if values.dtype == object:
        values = np.array([str(value) for value in values.flat]).reshape(values.shape)
    return xr.Variable(variable.dims, values, variable.attrs)
