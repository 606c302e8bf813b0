"""The layout and the order of imports that docs/architecture.md draws."""

import ast
from importlib.util import resolve_name

import pytest
from needs import ROOT

# A part may import those on later floors, and no other on its own.
FLOORS = [
    ("nodes", "cli"),
    ("presentation",),
    ("collection",),
    ("operations",),
    ("calibration",),
    ("attachment",),
    ("spectral",),
    ("files",),
    ("runtime",),
    ("families",),
    ("core",),
    ("kernels",),
]
FLOOR = {part: number for number, parts in enumerate(FLOORS) for part in parts}
HOST = {"comfy", "comfy_api", "comfy_execution", "folder_paths", "server"}


def imports(path):
    """Each import's full name and whether it is at the top level. The package is called `pack`."""
    tree = ast.parse(path.read_text("utf-8"))
    package = ".".join(["pack", *path.parent.relative_to(ROOT).parts])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", node in tree.body) for alias in node.names)


def folder_of(part):
    return ROOT / part if (ROOT / part).is_dir() else ROOT / "lora" / part


def test_every_part_has_a_floor_and_a_folder_of_tests():
    parts = {x.relative_to(ROOT / "lora").parts[0] for x in (ROOT / "lora").rglob("*.py")}
    assert parts - {"__init__.py"} == FLOOR.keys() - {"nodes", "cli", "kernels"}
    for part in FLOOR:
        assert any((ROOT / "tests" / folder_of(part).relative_to(ROOT)).rglob("test_*.py")), part


@pytest.mark.parametrize("part", FLOOR)
def test_imports_point_down_and_are_relative(part):
    found = [(path, *x) for path in folder_of(part).rglob("*.py") for x in imports(path)]
    assert any(name.startswith("pack.") for _, name, _ in found)
    for path, name, at_top in found:
        top, _, rest = name.partition(".")
        assert top not in ("lora_spectra", "kernels", "lora", "cli"), (path, name)
        other = rest.removeprefix("lora.").partition(".")[0]
        if top == "pack" and other not in (part, "__version__"):
            assert FLOOR[other] > FLOOR[part], (path, name)
            computes = (
                part in ("attachment", "spectral", "runtime") or path.parent.name == "formats"
            )
            assert other != "kernels" or computes, (path, name)
        if top in HOST:
            assert path.parent == ROOT / "nodes" / "host" and not at_top, (path, name)
