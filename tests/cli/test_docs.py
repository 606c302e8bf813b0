"""Every command and example of these pages runs as it is written, and every link leads on."""

import re
import runpy
import shlex
import shutil

import planted
import pytest
import torch
from needs import ROOT
from safetensors.torch import save_file

from lora_spectra.cli import main

LAYERS = {
    f"{block}.1.transformer_blocks.0.attn{n}.to_q": (640, 640)
    for block in ("input_blocks.4", "output_blocks.4")
    for n in (1, 2)
}


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The inputs that the pages name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tensors = {file: {} for file in ("a", "b", "dora", "base", "tuned")}
    for i, (name, shape) in enumerate(LAYERS.items()):
        stem, weight = f"diffusion_model.{name}", planted.randn(i, *shape)
        for seed, file in enumerate(("dora", "b", "a")):
            layer = planted.layer(10 * i + seed, shape, 8, scale=1.0)
            tensors[file] |= {
                f"{stem}.lora_up.weight": layer.up,
                f"{stem}.lora_down.weight": layer.down,
            }
        tensors["dora"][f"{stem}.dora_scale"] = torch.full((1, shape[1]), 18.0)
        tensors["base"][f"model.{stem}.weight"] = weight
        tensors["tuned"][f"model.{stem}.weight"] = weight + layer.dense()
    for file, content in tensors.items():
        save_file(content, f"{file}.safetensors")
    (tmp_path / "loras").mkdir()
    for file in ("a.safetensors", "b.safetensors"):
        shutil.copy(file, "loras")
    shutil.copytree("loras", "one-run")


@pytest.mark.parametrize("page", ["manual.md", "cli.md", "choosing.md"])
def test_commands(files, page):
    lines = [shlex.split(line) for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [line[1:] for line in lines if line[0] == "lora-spectra"]
    assert commands
    for command in commands:
        try:
            status = main(command)
        except SystemExit as stop:
            status = stop.code
        assert status == 0, command
    for line in lines:
        assert line[0] == "lora-spectra" or (ROOT / line[1]).is_file()


def test_the_manual_names_real_templates_and_messages():
    text = (ROOT / "docs" / "manual.md").read_text("utf-8")
    templates = re.findall(r"template \*\*(.+?)\*\*", text)
    assert {*templates} <= {path.stem for path in (ROOT / "example_workflows").glob("*.json")}
    table = text.partition("## Troubleshooting")[2].partition("## Glossary")[0]
    messages = re.findall("`(.+?)`", "".join(re.findall(r"^\|.*?\|", table, re.MULTILINE)))
    sources = [
        x for folder in ("lora", "nodes", "kernels", "web") for x in (ROOT / folder).rglob("*")
    ]
    code = "".join(x.read_text("utf-8") for x in sources if x.suffix in (".py", ".js"))
    assert templates and messages and not [x for x in messages if x not in code]


def test_links():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}

    links = [
        (page, *link.partition("#")[::2])
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text("utf-8"))
    ]
    assert links
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (page, path, anchor)


def test_python_examples(files, tmp_path):
    (tmp_path / "examples.py").write_text("\n".join(blocks("python.md", "python")), "utf-8")
    assert runpy.run_path("examples.py")["merged"].layers.keys() == LAYERS.keys()
