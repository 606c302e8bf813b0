"""Other ways to cut the sum of some LoRAs to a rank. Each maps factors to factors."""

from collections import defaultdict
from collections.abc import Callable

import torch
from shaped_loras import Pair, side_by_side

Inputs = list[list[Pair]]


def plain_qr(inputs: Inputs, rank: int, driver: str | None = None) -> list[Pair]:
    """The textbook method, layer by layer."""
    result = []
    for i in range(len(inputs[0])):
        up, down = side_by_side(inputs, i) if len(inputs) > 1 else inputs[0][i]
        (q_up, r_up), (q_down, r_down) = (
            torch.linalg.qr(up.float()),
            torch.linalg.qr(down.float().T),
        )
        p, s, qh = torch.linalg.svd(r_up @ r_down.T, full_matrices=False, driver=driver)
        result.append((q_up @ (p[:, :rank] * s[:rank]), qh[:rank] @ q_down.T))
    return result


def grouped(inputs: Inputs, rank: int) -> list[Pair]:
    """Layers of one shape together: a float64 Gram, Cholesky and gesvda. Raises on a zero layer."""
    groups, result = defaultdict(list), list(inputs[0])
    for i, (up, down) in enumerate(inputs[0]):
        groups[up.shape, down.shape].append(i)
    for rows in groups.values():
        ups, downs = ([torch.stack([x[i][side] for i in rows]) for x in inputs] for side in (0, 1))
        up = (torch.cat(ups, 2) if len(ups) > 1 else ups[0]).double()
        down = (torch.cat(downs, 1) if len(downs) > 1 else downs[0]).double()
        left, right = torch.linalg.cholesky(up.mT @ up), torch.linalg.cholesky(down @ down.mT)
        p, s, qh = torch.linalg.svd((left.mT @ right).float(), full_matrices=False, driver="gesvda")
        new_up = up @ (right @ qh[:, :rank].mT.double())
        new_down = (left @ (p[:, :, :rank] / s[:, None, :rank]).double()).mT @ down
        for i, *pair in zip(rows, new_up.float(), new_down.float(), strict=True):
            result[i] = pair[0], pair[1]
    return result


def dense_lowrank(inputs: Inputs, rank: int) -> list[Pair]:
    """Each dense delta through `torch.svd_lowrank`."""
    result = []
    for up, down in inputs[0]:
        u, s, v = torch.svd_lowrank(up.float() @ down.float(), q=rank + 10, niter=2)
        result.append((u[:, :rank] * s[:rank], v[:, :rank].T))
    return result


def peft_merge(inputs: Inputs, rank: int) -> Callable[[], list[Pair]]:
    """PEFT's `svd` merge, with its quicker thin SVD, on a model that is set up for one call."""
    from peft import LoraConfig, get_peft_model

    device, names = inputs[0][0][0].device, [f"input{i}" for i in range(len(inputs))]
    layers = [torch.nn.Linear(down.shape[1], len(up), device=device) for up, down in inputs[0]]
    (width,) = {len(down) for x in inputs for _, down in x}
    config = LoraConfig(r=width, lora_alpha=width, target_modules=r"\d+")
    model = get_peft_model(torch.nn.Sequential(*layers), config)
    adapted = model.base_model.model
    for name, factors in zip(names, inputs, strict=True):
        model.add_adapter(name, config)
        for layer, (up, down) in zip(adapted, factors, strict=True):
            layer.lora_B[name].weight.data = up.float()
            layer.lora_A[name].weight.data = down.float()

    def merged() -> list[Pair]:
        weights = [1.0] * len(names)
        model.add_weighted_adapter(
            names, weights, "all", "svd", svd_rank=rank, svd_full_matrices=False
        )
        return [
            (x.lora_B["all"].weight.data * x.scaling["all"], x.lora_A["all"].weight.data)
            for x in adapted
        ]

    return merged
