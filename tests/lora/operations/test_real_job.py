"""The main job on real files, against float64 dense algebra."""

import planted
import pytest
import torch

from lora_spectra import align, compare, inspect, load, merge, resize, save


@pytest.fixture(scope="module")
def real(data):
    return [load(data / "real" / name) for name in ("sd15-a.safetensors", "sd15-b.bin")]


@pytest.fixture
def ran_on(device):
    def check(report):
        assert report["backend"] == ("triton" if device.type == "cuda" else "torch")
        assert report["device"].startswith(device.type)

    return check


def singular_values(layer):
    """Of the dense delta, seen in a basis of the columns of `up`, where it loses nothing."""
    basis = torch.linalg.qr(layer.up.double()).Q
    return torch.linalg.svdvals(basis.T @ planted.dense(layer))


def test_spectra_and_resize(real, device, ran_on):
    for lora in real:
        report = inspect(lora, device=device)
        small, cut = resize(lora, rank=2, device=device)
        ran_on(report)
        ran_on(cut)
        assert len(report["layers"]) == 128
        for entry in report["layers"]:
            layer = lora.layers[entry["name"]]
            want = singular_values(layer)
            assert entry["singular_values"] == pytest.approx(
                want.tolist(), abs=3e-5 * float(want[0])
            )
            lost = planted.dense(layer) - planted.dense(small.layers[entry["name"]])
            assert lost.norm() <= 1.001 * want[2:].norm()


def test_align_merge_and_save(real, device, ran_on, tmp_path):
    a, b = real
    aligned, reference, report = align(b, a, device=device)
    merged, merging = merge([reference, aligned], [0.8, -0.5], device=device)
    ran_on(report)
    ran_on(merging)
    assert report["agreement_before"] < report["agreement_after"] < 0.25
    again = load(save(merged, tmp_path / "merged.safetensors")["output"])
    assert again.layers.keys() == a.layers.keys()
    for name, layer in again.layers.items():
        want = 0.8 * planted.dense(a.layers[name]) - 0.5 * planted.dense(b.layers[name])
        assert (planted.dense(layer) - want).norm() < 1e-5 * want.norm()


def test_the_two_are_unrelated(real, device):
    assert compare(real, device=device)["pairs"][0]["relation"] == "unrelated"
    assert "unrelated" in merge(real, method="procrustes", device=device)[1]["warnings"][0]


@pytest.mark.parametrize("file", ["sd15-a.safetensors", "sd15-b.bin", "gpt2-peft"])
def test_a_budget_needs_fewer_bytes_than_a_uniform_rank(data, device, tmp_path, file):
    lora = load(data / "real" / file)
    uniform, report = resize(
        lora, rank=max(x.rank for x in lora.layers.values()) // 2, device=device
    )
    shared, _ = resize(lora, max_error=report["error"], device=device)
    sizes = [
        save(x, tmp_path / f"{i}.safetensors")["bytes"] for i, x in enumerate((shared, uniform))
    ]
    assert sizes[0] <= 0.85 * sizes[1]
    limited, _ = resize(lora, size_mb=1, device=device)
    assert 0.98e6 <= save(limited, tmp_path / "limited.safetensors")["bytes"] <= 1e6
