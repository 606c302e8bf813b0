"""An install as ComfyUI Manager does it: clone, requirements.txt, restart."""

import subprocess

import host
import tiny_loras
from checkouts import repository
from graphs import node
from needs import missing

from lora_spectra import NODE_CLASS_MAPPINGS

SETTINGS = "[default]\nnetwork_mode = offline\nallow_git_url_install = true\nuse_uv = false\n"


def test_manager_installs_the_pack_from_a_git_url(tmp_path):
    _, python = host.checkout()

    def packages():
        return subprocess.check_output([python, "-m", "pip", "freeze"], cwd=tmp_path, text=True)

    before = packages()
    if "comfyui-manager" not in before.replace("_", "-"):
        missing("comfyui-manager in ComfyUI's environment")
    origin, base = repository(tmp_path / "origin" / "LoRA-Spectra"), tmp_path / "base"
    (base / "user" / "__manager").mkdir(parents=True)
    (base / "user" / "__manager" / "config.ini").write_text(SETTINGS)
    with host.serve(base, "--enable-manager", "--enable-manager-legacy-ui") as server:
        assert not NODE_CLASS_MAPPINGS.keys() & server.get("/object_info").keys()
        server.request("/v2/customnode/install/git_url", f"file://localhost{origin}", timeout=300)
    assert packages() == before

    with host.serve(base) as server:
        assert NODE_CLASS_MAPPINGS.keys() <= server.get("/object_info").keys()
        name = tiny_loras.write(base / "models" / "loras" / "a.safetensors", 0)
        entry = server.run({"1": node("Load", lora_name=name), "2": node("Analyse", lora=["1", 0])})
        assert entry["outputs"]["2"]["spectra"][0]["title"].startswith("a.safetensors: 4 layers")
        assert server.request("/extensions/LoRA-Spectra/panel.js")
