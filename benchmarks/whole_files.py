"""Resizing and merging whole LoRAs on a GPU, from factors and from file to file.

    python benchmarks/whole_files.py factors|files

Each time is followed by the result's error over the least possible, from float64 dense algebra.
"""

import argparse
import contextlib
import io
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from gpu_timing import machine, print_head, print_row, verdict, wall_ms
from lora_peers import Inputs, PeftMerge, dense_lowrank, grouped, plain_qr
from safetensors.torch import load_file, save_file
from shaped_loras import Pair, excess, pairs, random_lora

from lora_spectra.cli import main as command_line
from lora_spectra.kernels.fused import card
from lora_spectra.lora.files import load
from lora_spectra.lora.merging import merge
from lora_spectra.lora.resizing import resize
from lora_spectra.lora.saving import save
from lora_spectra.lora.value import Lora

# (model, rank, the rank to cut to, the least ratio to plain QR)
FILES = [
    ("SDXL", 32, 8, 50),
    ("SDXL", 128, 32, 100),
    ("Flux", 32, 8, 50),
    ("Flux", 128, 32, 100),
    ("SDXL", None, 16, 50),
]


def title(model: str, rank: int | None, cut: int) -> str:
    return f"{model}, {rank or '4…128'} → {cut}"


def timed(
    job: Callable[[], list[Pair]], inputs: Inputs, cut: int, repeats: int
) -> tuple[float, str]:
    results = []
    ms = wall_ms(lambda: results.append(job()), 1)
    if repeats > 1:
        ms = wall_ms(job, repeats)
    return ms, f"{ms:.1f} ({excess(inputs, results[0], cut):.4f})"


def best_driver(inputs: Inputs, cut: int) -> str:
    sample = [x[:: len(x) // 3] for x in inputs]
    drivers = ("gesvd", "gesvdj", "gesvda")
    return min(drivers, key=lambda name: wall_ms(partial(plain_qr, sample, cut, name), 2))


def peft_estimate(inputs: Inputs, cut: int) -> str:
    """One layer of each shape, times the number of such layers."""
    shapes = [(len(up), down.shape[1]) for up, down in inputs[0]]
    total, samples, results = 0.0, [], []
    for shape, count in Counter(shapes).items():
        samples.append([x[shapes.index(shape)] for x in inputs])
        job = PeftMerge(samples[-1], cut)
        total += count * wall_ms(lambda job=job: results.append(job()), 1)
    by_input = [list(layers) for layers in zip(*samples, strict=True)]
    return f"PEFT about {float(f'{total:.2g}'):.0f} ({excess(by_input, results, cut):.4f})"


def from_factors(name: str, loras: list[Lora], cut: int, target: int, with_peft: bool) -> None:
    inputs = list(map(pairs, loras))

    def ours() -> Lora:
        result, report = resize(loras[0], rank=cut) if len(loras) == 1 else merge(loras, rank=cut)
        assert report["backend"] == "triton"
        return result

    def unpacked() -> object:
        """A result makes each layer's tensors when they are first read; the peers do at once."""
        return ours().layers.values()

    def our_entry() -> tuple[float, str]:
        error, ms = excess(inputs, pairs(ours()), cut), wall_ms(unpacked, 11)
        return ms, f"{ms:.1f} ({error:.4f})"

    own, own_cell = our_entry()
    call = wall_ms(ours, 11)
    with patch.object(
        card, "override", card.Card(False, card.card_of(inputs[0][0][0].device).processors)
    ):
        _, single_cell = our_entry()
    plain, plain_cell = timed(
        partial(plain_qr, inputs, cut, best_driver(inputs, cut)), inputs, cut, 1
    )
    group, group_cell = timed(partial(grouped, inputs, cut), inputs, cut, 3)
    if len(loras) == 1:
        today = "svd_lowrank " + timed(partial(dense_lowrank, inputs, cut), inputs, cut, 1)[1]
    else:
        today = peft_estimate(inputs, cut) if with_peft else ""
    ratios = verdict(plain / own, target), verdict(group / own, 2)
    print_row(
        [
            name,
            own_cell,
            f"{call:.1f}",
            single_cell,
            plain_cell,
            ratios[0],
            group_cell,
            ratios[1],
            today,
        ]
    )


def file_to_file(name: str, lora: Lora, cut: int, folder: Path) -> list[object]:
    source, out, copy = (folder / f"{stem}.safetensors" for stem in ("in", "out", "copy"))
    save(lora, source, force=True)

    options = ("--force", "--device", "cuda")

    def ours() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            command_line(["resize", str(source), "-o", str(out), "--rank", str(cut), *options])

    ours()
    error = excess([pairs(load(source, device="cuda"))], pairs(load(out)), cut)
    written = load_file(out, "cuda")

    def only_bytes() -> None:
        load_file(source, "cuda")
        save_file({key: tensor.cpu() for key, tensor in written.items()}, copy)

    own, bare = wall_ms(ours, 3), wall_ms(only_bytes, 3)
    sizes = f"{source.stat().st_size / 1e6:.0f} → {out.stat().st_size / 1e6:.0f}"
    return [name, sizes, f"{own:.0f} ({error:.4f})", f"{bare:.0f}", verdict(bare / own, 1)]


def factors_table() -> None:
    columns = ("ours", "layers unread", "all fp32", "plain QR", "ratio", "grouped", "ratio")
    print_head("factors on the GPU, ms", *columns, "today's tools")
    for model, rank, cut, target in FILES:
        loras, name = [random_lora(model, rank, "cuda") for _ in range(3)], title(model, rank, cut)
        from_factors(f"resize {name}", loras[:1], cut, target, False)
        # PEFT's time does not depend on the rank.
        from_factors(f"merge three {name}", loras, cut, target, rank == 32)


def files_table() -> None:
    print_head("resize, file to file", "MB", "ours, ms", "safetensors alone", "ratio")
    for model, rank, cut, _ in FILES:
        with tempfile.TemporaryDirectory() as folder:
            lora = random_lora(model, rank, "cuda")
            print_row(file_to_file(title(model, rank, cut), lora, cut, Path(folder)))


def main() -> None:
    tables = {"factors": factors_table, "files": files_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    table = tables[parser.parse_args().table]
    torch.manual_seed(0)
    print(machine())
    table()


if __name__ == "__main__":
    main()
