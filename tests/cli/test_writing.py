import os

import planted
import pytest
import torch
from planted import gap
from safetensors.torch import load_file, save_file

from lora_spectra import load

A, B = planted.lora(1), planted.lora(2)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp8"])
@pytest.mark.parametrize(
    ("command", "want"),
    [
        ("resize a.safetensors --rank 5", A),
        ("resize a.safetensors --rank 99 --strength-model 0.5", planted.weighted_sum([A], [0.5])),
        ("align a.safetensors --to b.safetensors", A),
        (
            "merge a.safetensors b.safetensors --weights 1 -5e-1 --energy 0.99",
            planted.weighted_sum([A, B], [1, -0.5]),
        ),
        ("convert a.safetensors", A),
    ],
)
def test_the_reported_error_is_that_of_the_file(run, here, command, want, dtype):
    report = run(f"{command} -o out.safetensors --dtype {dtype} --json")
    saved, want = load("out.safetensors"), want if isinstance(want, dict) else planted.deltas(want)
    assert report["error"] == pytest.approx(gap(saved, want), rel=0.01, abs=2e-6)
    for entry in report["layers"]:
        layer = saved.layers[entry["name"]]
        error = gap({0: planted.dense(layer)}, {0: want[entry["name"]]})
        assert entry["error"] == pytest.approx(error, rel=0.01, abs=2e-6)
        assert entry["rank"] == layer.rank
    assert (report["dtype"], report["bytes"]) == (dtype, (here / "out.safetensors").stat().st_size)


def test_the_output_keeps_the_first_dtype_and_the_same_call_gives_the_same_bytes(run, here, write):
    write("half.safetensors", A, torch.float16)
    for out in ("one", "two"):
        run(f"merge half.safetensors b.safetensors --method tsv --rank 4 -o {out}.safetensors")
    assert {x.dtype for x in load_file("one.safetensors").values()} == {torch.float16}
    assert (here / "one.safetensors").read_bytes() == (here / "two.safetensors").read_bytes()


@pytest.mark.parametrize("out", ["out.safetensors", "peft-folder", "peft-v1.5/"])
def test_a_size_holds_for_a_file_and_a_folder(run, here, data, out):
    report = run(f"resize -o {out} --size-mb 1 --json", str(data / "real" / "sd15-a.safetensors"))
    files = [here / out] if out.endswith(".safetensors") else (here / out).iterdir()
    assert report["bytes"] <= sum(file.stat().st_size for file in files) <= 1e6
    # A folder has one rank, and one more would not fit.
    rank = max(layer["rank"] for layer in report["layers"])
    assert report["bytes"] >= (0.98e6 if out.endswith(".safetensors") else 1e6 * rank / (rank + 1))


def test_a_folder_resized_in_place_is_cut_once(run, data):
    run("convert -o out", str(data / "real" / "sd15-a.safetensors"))
    before = load("out")
    report = run("resize out -o out --size-mb 1 --force --json")
    assert report["error"] == pytest.approx(gap(load("out"), before), rel=1e-4)


def test_a_size_beyond_any_file_keeps_all(run):
    run("resize a.safetensors -o out.safetensors --size-mb 1e305")
    assert gap(load("out.safetensors"), A) < 3e-6


def test_a_forgotten_extension_is_pointed_out(run):
    assert "PEFT folder" in run("resize a.safetensors -o small --rank 2")
    assert f"small{os.sep}adapter_model" in run("resize a.safetensors -o small --rank 2", status=1)
    assert "PEFT" not in run("resize a.safetensors -o small.safetensors --rank 2")


def test_saving_runs_on_the_back_end_that_was_asked_for(run):
    pytest.importorskip("triton", minversion="3.6")
    command = "convert a.safetensors -o out.safetensors --dtype fp16 --force --json --backend"
    assert [run(command, name)["backend"] for name in ("triton", "torch")] == ["triton", "torch"]


@pytest.mark.parametrize("command", ["convert peft", "align peft --to b.safetensors"])
def test_a_scale_from_a_peft_folder_is_noted_once_and_never_again(run, here, command):
    tensors = load_file("a.safetensors")
    (here / "peft").mkdir()
    save_file(
        {key.replace("diffusion_model", "base_model.model"): x for key, x in tensors.items()},
        "peft/adapter_model.safetensors",
    )
    (here / "peft" / "adapter_config.json").write_text('{"lora_alpha": 32}')
    assert run(f"{command} -o out.safetensors").count("The scale in adapter_config") == 1
    assert "Note:" not in run("inspect out.safetensors")
