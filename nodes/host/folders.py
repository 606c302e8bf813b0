"""Files in ComfyUI's model and output folders."""

from pathlib import Path

Stamp = list[tuple[int, int]]


def names_in(folder: str) -> list[str]:
    """The files of one kind of model, such as "loras", as ComfyUI lists them."""
    import folder_paths

    return folder_paths.get_filename_list(folder)


def path_of(folder: str, name: str) -> Path:
    """Where one of `names_in(folder)` lies."""
    import folder_paths

    return Path(folder_paths.get_full_path_or_raise(folder, name))


def new_lora_path(prefix: str) -> tuple[Path, str]:
    """The next free numbered file in output/loras, and its name from the output folder on."""
    import folder_paths

    root = Path(folder_paths.get_output_directory(), "loras")
    # ComfyUI refuses a prefix that leaves `root`.
    folder, name, number, *_ = folder_paths.get_save_image_path(prefix, str(root))
    path = Path(folder, f"{name}_{number:05}_.safetensors")
    return path, path.relative_to(root.parent).as_posix()


def stamp(path: Path) -> Stamp:
    """A value that changes when the file does, or a PEFT configuration beside it."""
    files = (path, path.with_name("adapter_config.json"))
    return [(file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.exists()]
