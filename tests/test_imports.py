"""Imports point one way: nodes and cli, to lora, to kernels."""

import ast
from importlib.util import resolve_name

import pytest
from needs import ROOT

MAY_IMPORT = {
    "kernels": {"kernels"},
    "lora": {"kernels", "lora", "__version__"},
    "cli": {"kernels", "lora", "cli", "__version__"},
    "nodes": {"kernels", "lora", "nodes", "__version__"},
}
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


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way_and_are_relative(folder):
    found = [(path, *x) for path in (ROOT / folder).rglob("*.py") for x in imports(path)]
    assert any(name.startswith("pack.") for _, name, _ in found)
    for path, name, at_top in found:
        top, _, rest = name.partition(".")
        assert top not in ("lora_spectra", "kernels", "lora", "cli"), (path, name)
        if top == "pack":
            assert rest.partition(".")[0] in MAY_IMPORT[folder], (path, name)
        if top in HOST:
            assert folder == "nodes" and not at_top, (path, name)
