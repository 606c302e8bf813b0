"""What a host, real or stub, does when called as the nodes call it."""

from pathlib import Path


def _outcome(function, *arguments):
    try:
        return function(*arguments)
    except BaseException as error:
        return ["raises", type(error).__name__, isinstance(error, Exception)]


def answers():
    import comfy.model_management as management
    import comfy.utils
    import folder_paths

    output = Path(folder_paths.get_output_directory())

    def saved(prefix):
        folder, name, number, *_ = folder_paths.get_save_image_path(prefix, str(output / "loras"))
        Path(folder, f"{name}_{number:05}_.safetensors").touch()
        return [str(Path(folder).relative_to(output)), name, number]

    def found(name):
        return str(Path(folder_paths.get_full_path_or_raise("loras", name)).relative_to(output))

    bar = comfy.utils.ProgressBar(1)
    bar.update_absolute(3, 7)
    management.interrupt_current_processing()
    interrupts = [_outcome(management.throw_exception_if_processing_interrupted) for _ in range(2)]
    prefixes = ["asked/a", "asked/a", "asked/ü b", "../out", str(output.parent / "out")]
    return {
        "saved": [_outcome(saved, prefix) for prefix in prefixes],
        "listed": [n for n in folder_paths.get_filename_list("loras") if n.startswith("asked")],
        "found": [_outcome(found, name) for name in ("asked/a_00002_.safetensors", "absent.pt")],
        "absent": folder_paths.get_full_path("loras", "absent.pt"),
        "bar": [bar.current, bar.total],
        "interrupts": interrupts,
        "emptied": management.soft_empty_cache(),
        "device": type(management.get_torch_device()).__name__,
    }
