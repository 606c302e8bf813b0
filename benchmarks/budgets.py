"""What one budget for the file gains over one rank for all layers, in bytes on disk.

python benchmarks/budgets.py FILE...
"""

import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from lora_spectra.lora.core.value import Lora
from lora_spectra.lora.files.loading import load
from lora_spectra.lora.operations.resize import resize
from lora_spectra.lora.operations.save import save


def on_disk(small: Lora, whole: Lora) -> tuple[int, float]:
    """The size of the saved file, and its error from dense float64 matrices."""
    with TemporaryDirectory() as folder:
        saved = save(small, Path(folder) / "small.safetensors")
        layers = load(saved["output"]).layers
    lost = energy = 0.0
    for name, layer in whole.layers.items():
        delta = layer.dense().double()
        lost += float((delta - (layers[name].dense() if name in layers else 0)).square().sum())
        energy += float(delta.square().sum())
    return saved["bytes"], math.sqrt(lost / energy)


def main() -> None:
    print("| file | uniform rank | its error | error at equal size | size at equal error |")
    print("|---|---|---|---|---|")
    for path in sys.argv[1:]:
        lora = load(path)
        top = max(layer.rank for layer in lora.layers.values())
        for rank in (top // 2, top // 4):
            size, error = on_disk(resize(lora, rank=rank)[0], lora)
            same_size = on_disk(resize(lora, size_mb=size / 1e6)[0], lora)
            same_error = on_disk(resize(lora, max_error=error)[0], lora)
            assert same_size[0] <= size and same_error[1] <= error
            figures = f"{error:.1%} | {same_size[1]:.1%} | {same_error[0] / size:.0%}"
            print(f"| {lora.name} | {rank} of {top} | {figures} |")


if __name__ == "__main__":
    main()
