"""What every node says of itself, and what loading them all costs."""

import subprocess
import sys
from collections import Counter

import pytest
from needs import ROOT

from lora_spectra import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS


def inputs(node_class):
    return {name: x for group in node_class.INPUT_TYPES().values() for name, x in group.items()}


@pytest.mark.parametrize("name", NODE_CLASS_MAPPINGS)
def test_every_node_explains_itself(name):
    node_class = NODE_CLASS_MAPPINGS[name]
    page = (ROOT / "web" / "docs" / f"{name}.md").read_text("utf-8")
    assert NODE_DISPLAY_NAME_MAPPINGS[name].startswith(page.splitlines()[0].removeprefix("# "))
    assert node_class.DESCRIPTION.endswith(".")
    assert all(node_class.OUTPUT_TOOLTIPS)
    for input_name, (_, options) in inputs(node_class).items():
        assert options["tooltip"]
        assert f"`{input_name}`" in page
    assert f"{name}.md" in (ROOT / "docs" / "nodes.md").read_text("utf-8")


def test_no_menu_is_long():
    menus = Counter(node_class.CATEGORY for node_class in NODE_CLASS_MAPPINGS.values())
    assert {menu.partition("/")[0] for menu in menus} == {"LoRA Spectra"}
    assert max(menus.values()) <= 8


def test_loading_the_pack_imports_neither_triton_nor_comfy(tmp_path):
    script = "import sys, lora_spectra; lora_spectra.NODE_CLASS_MAPPINGS; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, text=True
    ).split()
    assert "lora_spectra.nodes" in loaded
    assert not {name.partition(".")[0] for name in loaded} & {"triton", "comfy", "scipy"}
