"""What `calibrate` costs in time and memory, on a model of Flux's shapes with random weights.

It needs a CUDA GPU with 30 GB. `--small --side 128` is a quick try on any device.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch
from result_tables import print_head, print_row
from torch import Tensor, nn
from torch.nn import functional

import lora_spectra as ls
from lora_spectra import attach
from lora_spectra.lora.core.layers import LowRank

STEPS, RANK, HEADS = 20, 64, 24


def attend(qkv: Tensor) -> Tensor:
    q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:]), 1 + scale)


class Stream(nn.Module):
    def __init__(self, h: int) -> None:
        super().__init__()
        self.mod, self.qkv, self.proj = nn.Linear(h, 6 * h), nn.Linear(h, 3 * h), nn.Linear(h, h)
        self.wide, self.narrow = nn.Linear(h, 4 * h), nn.Linear(4 * h, h)


class Double(nn.Module):
    def __init__(self, h: int) -> None:
        super().__init__()
        self.text, self.image = Stream(h), Stream(h)

    def forward(self, parts: list[Tensor], vector: Tensor) -> list[Tensor]:
        streams, results = (self.text, self.image), []
        mods = [stream.mod(vector)[:, None].chunk(6, -1) for stream in streams]
        qkv = [s.qkv(modulated(x, *m[:2])) for s, x, m in zip(streams, parts, mods, strict=True)]
        mixed = attend(torch.cat(qkv, 1)).split([x.shape[1] for x in parts], 1)
        for stream, x, mod, attended in zip(streams, parts, mods, mixed, strict=True):
            x = x + mod[2] * stream.proj(attended)
            hidden = functional.gelu(stream.wide(modulated(x, *mod[3:5])))
            results.append(x + mod[5] * stream.narrow(hidden))
        return results


class Single(nn.Module):
    def __init__(self, h: int) -> None:
        super().__init__()
        self.mod, self.first, self.second = (
            nn.Linear(h, 3 * h),
            nn.Linear(h, 7 * h),
            nn.Linear(5 * h, h),
        )

    def forward(self, x: Tensor, vector: Tensor) -> Tensor:
        shift, scale, gate = self.mod(vector)[:, None].chunk(3, -1)
        qkv, hidden = self.first(modulated(x, shift, scale)).tensor_split([3 * x.shape[-1]], -1)
        return x + gate * self.second(torch.cat([attend(qkv), functional.gelu(hidden)], -1))


class Flux(nn.Module):
    def __init__(self, h: int) -> None:
        super().__init__()
        self.enter, self.leave = nn.Linear(64, h), nn.Linear(h, 64)
        self.doubles = nn.ModuleList(Double(h) for _ in range(19))
        self.singles = nn.ModuleList(Single(h) for _ in range(38))

    def forward(self, latent: Tensor, text: Tensor, vector: Tensor) -> Tensor:
        parts = [text, self.enter(latent)]
        for block in self.doubles:
            parts = block(parts, vector)
        x = torch.cat(parts, 1)
        for block in self.singles:
            x = block(x, vector)
        return self.leave(x[:, text.shape[1] :])


def cost(work: Callable[[], object], device: str) -> tuple[float, float, object]:
    """Seconds, the GPU's peak in GB, and the result."""
    if on_gpu := device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start, result = time.perf_counter(), work()
    if on_gpu:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() / 1e9 if on_gpu else math.nan
    return time.perf_counter() - start, peak, result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024, help="of the picture, in pixels")
    parser.add_argument("--small", action="store_true")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    width, words, rank = (192, 8, 4) if args.small else (3072, 512, RANK)
    with torch.device("meta"):
        model = Flux(width).bfloat16().requires_grad_(False)
    for weight in model.to_empty(device=device).parameters():
        weight.normal_(0, 0.5 * weight.shape[-1] ** -0.5)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    layers = {
        name: LowRank(noise(x.out_features, rank).cpu(), noise(rank, x.in_features).cpu(), 3e-4)
        for name, x in model.named_modules()
        if isinstance(x, nn.Linear) and "." in name
    }
    lora = ls.Lora(layers, dtype=torch.bfloat16)
    start, text, vectors = (
        noise(1, (args.side // 16) ** 2, 64),
        noise(1, words, width),
        noise(STEPS, 1, width),
    )

    def run(steps: int = STEPS) -> Tensor:
        x = start
        for vector in vectors[:steps]:
            x = x - model(x, text, vector) / STEPS
        return x

    run(1)
    picture, bare_peak, _ = cost(run, device)
    with attach(model, [lora]):
        _, lora_peak, _ = cost(lambda: run(2), device)
    seconds, peak, (seen, report) = cost(lambda: ls.calibrate(model, lora, run), device)
    assert not (report["unseen"] or report["warnings"]), report
    held = sum(x.rows.nbytes for x in seen.calibration[0].layers.values()) / 1e9

    print_head("layers", "a picture, s", "calibrate, s", "in pictures (at most 10)", "passes")
    print_row(
        [len(layers), picture, seconds, seconds / picture, report["calls"] + report["probes"]]
    )
    print_head(
        "peak GB: bare sampler",
        "more with the LoRA on",
        "more to calibrate (at most 1)",
        "samples, in RAM",
    )
    print_row([bare_peak, lora_peak - bare_peak, peak - bare_peak, held])
    print_head(
        "resize to a quarter", "first call, s", "again, s", "back end", "error", "effect error"
    )
    size_mb = sum(x.up.nbytes + x.down.nbytes for x in layers.values()) / 4e6 + 0.1
    first, _, _ = cost(lambda: ls.resize(seen, size_mb=size_mb, device=device), device)
    again, _, (_, cut) = cost(lambda: ls.resize(seen, size_mb=size_mb, device=device), device)
    print_row(["calibrated", first, again, cut["backend"], cut["error"], cut["effect_error"]])
    some = ls.Lora(dict([*layers.items()][:10]), calibration=seen.calibration)
    errors = [ls.resize(some, rank=rank // 4, device=x)[1]["effect_error"] for x in (device, "cpu")]
    assert abs(errors[0] - errors[1]) < 1e-4, errors


if __name__ == "__main__":
    main()
