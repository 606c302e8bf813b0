"""Files in ComfyUI's model and output folders."""

from contextlib import suppress
from itertools import count
from pathlib import Path

Stamp = list[tuple[int, int]]

_MODEL_FOLDERS = "checkpoints", "diffusion_models", "unet_gguf"  # ComfyUI-GGUF adds the last


def names_in(folder: str) -> list[str]:
    """The files of one kind of model, such as "loras", as ComfyUI lists them."""
    import folder_paths

    return folder_paths.get_filename_list(folder)


def path_of(folder: str, name: str) -> Path:
    """Where one of `names_in(folder)` lies."""
    import folder_paths

    return Path(folder_paths.get_full_path_or_raise(folder, name))


def lora_folders() -> list[Path]:
    import folder_paths

    return [*map(Path, folder_paths.get_folder_paths("loras"))]


def lora_paths() -> dict[str, Path]:
    """All files in the LoRA folders by their names, except links that lead nowhere."""
    paths = {}
    for name in names_in("loras"):
        with suppress(FileNotFoundError):
            paths[name] = path_of("loras", name)
    return paths


def checkpoint_names() -> list[str]:
    """Every model's file, as folder/name."""
    import folder_paths

    folders = [x for x in _MODEL_FOLDERS if x in folder_paths.folder_names_and_paths]
    return [f"{folder}/{name}" for folder in folders for name in names_in(folder)]


def checkpoint_path(name: str) -> Path:
    """Where one of `checkpoint_names()` lies."""
    return path_of(*name.split("/", 1))


def new_output_path(kind: str, prefix: str, suffix: str = ".safetensors") -> tuple[Path, str]:
    """The next free numbered file in output/`kind`, and its name from the output folder on."""
    import folder_paths

    root = Path(folder_paths.get_output_directory(), kind)
    # ComfyUI refuses a prefix that leaves `root`.
    folder, name, first, *_ = folder_paths.get_save_image_path(prefix, str(root))
    paths = (Path(folder, f"{name}_{number:05}_{suffix}") for number in count(first))
    # A loader would find a file of the same name under models/ first.
    path = next(x for x in paths if not folder_paths.get_full_path(kind, str(x.relative_to(root))))
    return path, path.relative_to(root.parent).as_posix()


def saved_name(path: Path) -> str:
    """What loaders call a file in output/loras. For any other file, a ValueError."""
    import folder_paths

    return str(path.relative_to(Path(folder_paths.get_output_directory(), "loras")))


def stamp(path: Path) -> Stamp:
    """A value that changes when the file does, or a PEFT configuration beside it."""
    files = (path, path.with_name("adapter_config.json"))
    return [(file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.exists()]


class Watch:
    """Files that a node learns of only as it runs, after ComfyUI has asked what has changed."""

    def __init__(self) -> None:
        self._stamps: dict[Path, Stamp] = {}
        self._changes = 0

    def add(self, path: Path) -> None:
        self._stamps[path] = stamp(path)

    def changes(self) -> int:
        """A number for `IS_CHANGED`, which grows when any of the files has changed or gone."""
        now = {path: stamp(path) for path in self._stamps}
        self._changes += now != self._stamps
        self._stamps = now
        return self._changes
