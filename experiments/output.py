"""Where an experiment's figure and data go."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import xarray as xr
from absl import flags
from matplotlib.figure import Figure

from cgd_jax import load_result, plots, save_result
from cgd_jax.sweeps.storage import to_json

# absl would otherwise show JAX's note on each accelerator that is absent.
logging.getLogger("jax").setLevel(logging.WARNING)

OUT_DIR = flags.DEFINE_string("out_dir", "results", "The folder for figures and data.")
OVERWRITE = flags.DEFINE_bool("overwrite", False, "Replace a result that was made with other flags.")


def save(name: str, figure: Figure, data: xr.Dataset) -> None:
    """Write `name`.png, and `name`.nc with the script's flags and the library versions.

    A result is replaced only by a run with the same flags, unless --overwrite is given.
    """
    data_path, figure_path = (Path(OUT_DIR.value).expanduser() / f"{name}.{kind}" for kind in ("nc", "png"))
    config = _script_flags()
    if not (OVERWRITE.value or not data_path.exists() or _made_with(data_path, config)):
        sys.exit(f"{data_path} was not made with these flags. Choose another --out_dir, or pass --overwrite.")
    save_result(data, data_path, config=config, overwrite=True)
    plots.save_figure(figure, figure_path, overwrite=True)
    print(f"Wrote {figure_path} and {data_path}")


def _script_flags() -> dict[str, Any]:
    """The flags of the script and of the modules beside it, without those of absl, JAX and this module."""
    ours = {sys.argv[0], *(path.stem for path in Path(__file__).parent.glob("*.py"))} - {__name__}
    modules = flags.FLAGS.flags_by_module_dict()
    return {flag.name: flag.value for module in modules if module in ours for flag in modules[module]}


def _made_with(path: Path, config: dict[str, Any]) -> bool:
    try:
        return json.loads(load_result(path).attrs["config"]) == json.loads(to_json(config))
    except ValueError:
        return False
