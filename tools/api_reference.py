"""Build docs/api.md from the docstrings of the public names. `make api` runs this."""

import enum
import inspect
import re
import textwrap
from pathlib import Path
from types import ModuleType
from typing import Any

import cgd_jax

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
TOPICS = {
    "control": "Optimisers",
    "curvature": "Curvature",
    "stability": "Stability",
    "diagnosis": "Stability",
    "flows": "Stability",
    "run": "Runs and sweeps",
    "sweeps": "Runs and sweeps",
    "diagonal": "The diagonal network",
    "problems": "Built-in problems",
    "plots": "Plots",
    "_core": "Failure",
}


def reference() -> str:
    """The whole page: an index, then each public name under its topic."""
    topics: dict[str, dict[str, Any]] = {title: {} for title in TOPICS.values()}
    for name, value in public_names(cgd_jax).items():
        if isinstance(value, ModuleType):
            topics[TOPICS[name]].update({f"{name}.{key}": member for key, member in public_names(value).items()})
        else:
            topics[TOPICS[value.__module__.split(".")[1]]][name] = value
    index = [f"| {title} | {', '.join(map(link, names))} |" for title, names in topics.items()]
    parts = [
        "# API reference",
        "<!-- fmt: off -->",  # ruff would reformat the examples, and the page would then be stale.
        "Built from the docstrings by `make api`. Every name is an attribute of `cgd_jax`.",
        "\n".join(["| Topic | Names |", "|---|---|", *index]),
    ]
    for title, names in topics.items():
        parts += [f"## {title}", *(entry(name, value) for name, value in names.items())]
    return "\n\n".join(parts) + "\n"


def public_names(module: ModuleType) -> dict[str, Any]:
    exported = [name for name, value in vars(module).items() if name[0] != "_" and not isinstance(value, ModuleType)]
    return {name: getattr(module, name) for name in sorted(getattr(module, "__all__", exported), key=str.lower)}


def link(name: str) -> str:
    return f"[`{name}`](#{name.lower().replace('.', '')})"


def entry(name: str, value: Any) -> str:
    if not callable(value):
        items = ", ".join(f"`{item}`" for item in value)
        return f"### {name}\n\nA {type(value).__name__} of {items}."
    if isinstance(value, enum.EnumType):
        summary = "Members: " + ", ".join(f"`{member}`" for member in value.__members__) + "."
    elif isinstance(value, type) and issubclass(value, Warning):
        summary = f"A `{value.__bases__[0].__name__}`."
    else:
        summary = f"```text\n{signature(name, value)}\n```"
    return f"### {name}\n\n{summary}\n\n{markdown(inspect.getdoc(value) or '')}".rstrip()


def signature(name: str, function: Any) -> str:
    """Without annotations, and with functions by name, since their text differs between library versions."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name.startswith("_"):
            continue
        default = parameter.default
        if callable(default) and default is not parameter.empty:
            default = Verbatim(default.__name__)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return textwrap.fill(f"{name}{inspect.Signature(parameters)}", 100, subsequent_indent="    ")


class Verbatim(str):
    __repr__ = str.__str__


def markdown(docstring: str) -> str:
    """A Google-style docstring as Markdown. Indented equations are code blocks in both."""
    prose, *sections = re.split(r"^([A-Z][a-z]+):\n((?:(?:    .*)?(?:\n|\Z))+)", docstring, flags=re.MULTILINE)
    parts = [escaped(prose)]
    for title, indented, after in zip(sections[::3], sections[1::3], sections[2::3], strict=True):
        body = textwrap.dedent(indented).strip()
        if title.startswith("Example"):
            parts.append(f"```pycon\n{body}\n```")
        else:
            parts += [f"**{title}**", escaped(re.sub(r"^([*\w][*\w, ]*): ", as_item, body, flags=re.MULTILINE))]
        parts.append(escaped(after))
    return "\n\n".join(part.strip("\n") for part in parts if part.strip())


def as_item(match: re.Match[str]) -> str:
    """An argument's name opens a list item, but a sentence with a colon in it does not."""
    names = match[1].split(", ")
    return match[0] if any(" " in name for name in names) else f"- `{match[1]}`: "


def escaped(text: str) -> str:
    """Keep the star of θ* from starting italics, outside code."""
    return re.sub(r"(`[^`]*`|^    .*$)|\*", lambda match: match[1] or r"\*", text, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
