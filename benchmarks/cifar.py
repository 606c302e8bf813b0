"""google/ddpm-cifar10-32 with a DDIM sampler and triggers, for the LoRAs in the test data."""

import torch

ALPHAS = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)


def load_model(dtype: torch.dtype, device: str) -> torch.nn.Module:
    from diffusers import UNet2DModel

    options = {"class_embed_type": "identity", "torch_dtype": dtype}
    model = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", **options)
    return model.requires_grad_(False).to(device, memory_format=torch.channels_last)


def trigger(word: str | None) -> torch.Tensor:
    """The model takes no text. Its LoRAs answer to a vector that is added to the time embedding."""
    if word is None:
        return torch.zeros(512)
    return 0.2 * torch.randn(512, generator=torch.Generator().manual_seed(sum(word.encode())))


@torch.no_grad()
def draw(
    model: torch.nn.Module, word: str | None, count: int, seed: int, steps: int
) -> torch.Tensor:
    """(count, 3, 32, 32), from −1 to 1."""
    weight = next(model.parameters())
    x = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    x, labels = x.to(weight.device), trigger(word).to(weight).expand(count, -1)
    times = torch.linspace(950, 0, steps).long().tolist()
    for time, after in zip(times, [*times[1:], None], strict=True):
        now, then = ALPHAS[time].item(), 1.0 if after is None else ALPHAS[after].item()
        shown = x.to(weight.dtype, memory_format=torch.channels_last)
        noise = model(shown, torch.full((count,), time, device=x.device), labels).sample.float()
        clean = ((x - (1 - now) ** 0.5 * noise) / now**0.5).clamp(-1, 1)
        x = then**0.5 * clean + ((1 - then) / (1 - now)) ** 0.5 * (x - now**0.5 * clean)
    return x
