"""Pictures, calibrations and refits of the test data's LoRAs, each made once and then kept."""

import re
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import cifar
import torch
from torch import Tensor

import lora_spectra as ls
from lora_spectra.lora.attachment.attachment import attached
from lora_spectra.lora.attachment.placement import locate
from lora_spectra.lora.core.layers import LowRank

WATCHED = {"count": 4, "seed": 100, "steps": 20}
OWN_SEEDS = {"frame-on-trigger": {"seed": 101}, "sketch-on-trigger": {"seed": 102}}  # as fit asks
JUDGED = {"count": 8, "seed": 7, "steps": 10}


def word_of(name: str) -> str | None:
    return name.removesuffix("-on-trigger") if name.endswith("-on-trigger") else None


class Trials:
    def __init__(self, data: Path, folder: Path, dtype: torch.dtype) -> None:
        self.folder, self.dtype = folder, dtype
        self.lora = cache(lambda name: ls.load(data / "pictures" / f"{name}.safetensors"))
        self.analysis = cache(lambda name: ls.inspect(self.lora(name), channels=False))
        folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def model(self) -> torch.nn.Module:
        return cifar.load_model(self.dtype, "cuda" if torch.cuda.is_available() else "cpu")

    def kept(self, label: str, make: Callable[[], Any]) -> Any:
        path = self.folder / f"{label}.pt"
        if not path.exists():
            torch.save(make(), partial := path.with_suffix(".part"))
            partial.rename(path)
        return torch.load(path, weights_only=False)

    def on(self, lora: ls.Lora) -> Any:
        return attached(self.model, locate(self.model, lora).terms)

    def pictures(self, label: str, make: Callable[[], ls.Lora], word: str | None) -> Tensor:
        def draw() -> Tensor:
            with self.on(make()):
                return cifar.draw(self.model, word, **JUDGED).cpu()

        return self.kept(f"pictures of {label} on {word}", draw)

    def ends(self, name: str, word: str | None) -> tuple[Tensor, Tensor]:
        """The pictures of no LoRA, and of the whole one."""
        bare = self.pictures("no LoRA", lambda: ls.Lora({}), word)
        return bare, self.pictures(name, lambda: self.lora(name), word)

    def error(self, label: str, make: Callable[[], ls.Lora], name: str, word: str | None) -> float:
        """The `picture_error` of `ls.measure`, without drawing the same pictures again."""
        bare, wanted = self.ends(name, word)
        got = self.pictures(label, make, word)
        distance, effect = ((x - wanted).flatten(1).norm(dim=1).mean() for x in (got, bare))
        return float(distance / effect)

    def seen(self, name: str) -> ls.Lora:
        def run() -> Tensor:
            return cifar.draw(self.model, word_of(name), **WATCHED | OWN_SEEDS.get(name, {}))

        return self.kept(f"seen-{name}", lambda: ls.calibrate(self.model, self.lora(name), run)[0])

    def bytes_at(self, name: str, rank: float) -> int:
        """The size of the file at one rank for all layers; in proportion for a rank under 1."""
        sizes = {point["rank"]: point["bytes"] for point in self.analysis(name)["rank_curve"]}
        return sizes[rank] if rank >= 1 else int(sizes[1] * rank)

    def thorough_cut(self, name: str, values: int) -> ls.Lora:
        """The cut to this many values by the method that `calibrate` must match, written apart.

        It switches off each residual or attention block on 16 inputs: about 600 forward passes.
        """
        parts = self.kept(f"thorough-{name}", lambda: self._components(name))
        costs = {key: len(up) + down.shape[1] for key, (up, down, _) in parts.items()}
        gains = [(x / costs[key], key) for key, part in parts.items() for x in part[2].tolist()]
        ranks = dict.fromkeys(parts, 0)
        for _, key in sorted(gains, reverse=True):
            if costs[key] <= values:
                values, ranks[key] = values - costs[key], ranks[key] + 1
        layers = {
            key: LowRank(parts[key][0][:, :k], parts[key][1][:k]) for key, k in ranks.items() if k
        }
        return ls.Lora(layers)

    @torch.no_grad()
    def _components(self, name: str) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
        model, layers, shown = self.model, {}, []
        for key, layer in self.lora(name).layers.items():
            basis, rest = torch.linalg.qr(layer.scale * layer.up.float())
            layers[key] = LowRank(basis, rest @ layer.down.float())
        covariance, energy = dict.fromkeys(layers, 0.0), dict.fromkeys(layers, 0.0)

        def watch(key: str, _: Tensor, z: Tensor, outputs: list[Tensor]) -> None:
            z = z.movedim(1, -1).flatten(0, -2).float()
            covariance[key] += (z.T @ z).cpu()
            energy[key] += outputs[0].float().square().sum().item()

        with self.on(ls.Lora(layers)) as attachment:
            for term in attachment.terms:
                term.watch = lambda *seen, key=term.name: watch(key, *seen)
            with model.register_forward_pre_hook(lambda _, arguments: shown.append(arguments)):
                cifar.draw(model, word_of(name), **WATCHED)
            few = [torch.cat(column)[::5] for column in zip(*shown, strict=True)]

            def predict(off: list[str]) -> Tensor:
                for term in attachment.terms:
                    term.watch = None
                attachment.set_gains(
                    {term: float(term.name not in off) for term in attachment.terms}
                )
                return model(*few).sample.float()

            full, parts = predict([]), {}
            for block in {re.match(r".*\.\d+\.(?=\D)", key)[0] for key in layers}:
                members = [key for key in layers if key.startswith(block)]
                moved = (predict(members) - full).square().sum().item()
                worth = moved / sum(covariance[key].trace() / energy[key] for key in members)
                for key in members:
                    values, vectors = torch.linalg.eigh(covariance[key] * (worth / energy[key]))
                    vectors = vectors.flip(1)
                    parts[key] = (
                        layers[key].up @ vectors,
                        vectors.T @ layers[key].down,
                        values.flip(0),
                    )
        return parts
