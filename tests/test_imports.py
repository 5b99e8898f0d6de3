import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import cgd_jax

PACKAGE = Path(cgd_jax.__file__).parent
LAYERS = [
    {"_core", "run"},
    {"curvature"},
    {"control", "sweeps", "problems"},
    {"stability"},
    {"diagnosis", "flows", "diagonal"},
    {"plots"},
    {"cli"},
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if path != PACKAGE / "__init__.py"
}


def part_of(module):
    return module.split(".")[1]


def imports_of(module):
    """The package's modules that `module` imports, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            names.update(member if member in MODULES else node.module for member in members)
    assert "cgd_jax" not in names, f"{module} imports from the top level, which hides the layer it uses"
    return names & MODULES.keys()


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_no_module_imports_from_a_layer_above_it():
    height = {part: level for level, parts in enumerate(LAYERS) for part in parts}
    assert {part_of(module) for module in MODULES} <= height.keys(), "Give the new module a place in LAYERS."
    pairs = [(module, used) for module in MODULES for used in imports_of(module)]
    assert [(module, used) for module, used in pairs if height[part_of(used)] > height[part_of(module)]] == []


def test_imports_form_no_cycle_among_modules_or_among_subpackages():
    modules = {module: imports_of(module) for module in MODULES}
    parts = {part_of(module): set() for module in MODULES}
    for module, used in modules.items():
        parts[part_of(module)] |= set(map(part_of, used)) - {part_of(module)}
    for graph in modules, parts:
        assert set(graphlib.TopologicalSorter(graph).static_order()) == graph.keys()  # A cycle raises.


def test_nothing_outside_the_sweeps_looks_inside_their_engine():
    outside = [module for module in MODULES if part_of(module) != "sweeps"]
    assert [module for module in outside if any(".engine" in used for used in imports_of(module))] == []


def test_every_public_name_loads_and_has_a_docstring():
    # A NamedTuple or a dataclass with no docstring is given its signature as one, which starts with its name.
    docs = {name: getattr(cgd_jax, name).__doc__ for name in cgd_jax.__all__}
    assert [name for name, doc in docs.items() if not doc or doc.startswith(f"{name}(")] == []


def test_the_package_and_the_command_load_no_heavy_library_until_used():
    loaded = python("import sys, cgd_jax, cgd_jax.cli; print(*sys.modules)")
    assert {"jax", "xarray", "matplotlib"}.isdisjoint(loaded)


def test_drawing_a_stored_result_does_not_load_jax():
    assert "jax" not in python("import sys, cgd_jax.cli.plot; print(*sys.modules)")


@pytest.mark.full
def test_importing_any_module_starts_no_device_and_changes_no_setting():
    core = [module for module in MODULES if part_of(module) not in ("plots", "cli")]
    code = f"""
import sys, jax
settings = dict(jax.config.values)
import {", ".join(core)}
print(*sys.modules)
import {", ".join(MODULES)}
assert settings.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # JAX refuses this once an array has been made.
"""
    assert {"xarray", "matplotlib", "sklearn"}.isdisjoint(python(code))
