"""LoRAs from ComfyUI's folders."""

from pathlib import Path

from ..lora.core.value import Lora
from ..lora.files import load
from .schema import LORA, Inputs, Node, field

Stamp = list[tuple[int, int]]


def stamp(*paths: Path) -> Stamp:
    """What changes when one of these files does."""
    return [(path.stat().st_mtime_ns, path.stat().st_size) for path in paths if path.exists()]


def lora_path(name: str) -> Path:
    import folder_paths

    return Path(folder_paths.get_full_path_or_raise("loras", name))


def lora_stamp(path: Path) -> Stamp:
    return stamp(path, path.with_name("adapter_config.json"))


class Load(Node):
    """Reads a LoRA from the loras folder, in any common format, for the other Spectra nodes."""

    title = "Load LoRA"
    outputs = {"lora": (LORA, "The LoRA, with the scale that ComfyUI gives it at strength 1.")}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        import folder_paths

        names = folder_paths.get_filename_list("loras")
        return {"required": {"lora_name": field(names, "A file in models/loras or output/loras.")}}

    @classmethod
    def IS_CHANGED(cls, lora_name: str | None) -> str:
        # A name that comes through a link is not known yet.
        return str(lora_name and lora_stamp(lora_path(lora_name)))

    def run(self, lora_name: str) -> tuple[Lora]:
        return (load(lora_path(lora_name)),)
