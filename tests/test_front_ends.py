"""For one job, the node, the command and the function give the same report and the same file."""

import json
import math
from pathlib import Path

import pytest
import stub_comfy
import tiny_loras
import torch
from graphs import run_node
from planted import randn
from safetensors.torch import save_file

import lora_spectra as ls
from lora_spectra.cli import main
from lora_spectra.lora.files.checkpoints import read_model
from lora_spectra.lora.runtime.dtypes import DTYPES
from lora_spectra.nodes.host.models import HostModel

A, B, DORA = (f"models/loras/{name}.safetensors" for name in ("a", "b", "dora"))
BASE, TUNED = (f"models/checkpoints/{name}.safetensors" for name in ("base", "tuned"))
LIMITS = [("rank", 3), ("energy", 0.9), ("max_error", 0.1), ("size_mb", 0.02)]
OUT = "out.safetensors"


@pytest.fixture(autouse=True, params=["fp32", "bf16", "fp8"])
def stored(request, tmp_path, monkeypatch):
    """Writes the inputs in one dtype, and gives that."""
    stub_comfy.install(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
    dtype, a = DTYPES[request.param], tiny_loras.tensors(0)
    base = {f"{stem}.weight": randn(0, *shape) for stem, shape in tiny_loras.LAYERS.items()}
    tuned = {f"{s}.weight": base[f"{s}.weight"] + x for s, x in tiny_loras.deltas(a).items()}
    stem = min(tiny_loras.LAYERS)
    dora = a | {f"{stem}.dora_scale": base[f"{stem}.weight"].norm(dim=0, keepdim=True)}
    files = {A: a, B: tiny_loras.tensors(1), DORA: dora, BASE: base, TUNED: tuned}
    for path, tensors in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        kind = torch.float16 if path in (DORA, BASE, TUNED) and dtype.itemsize == 1 else dtype
        save_file({key: x.to(kind) for key, x in tensors.items()}, path)
    return dtype


@pytest.fixture
def command(capsys):
    def command(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return command


def loaded(path):
    return run_node("Load", lora_name=Path(path).name).lora


def flag(limit, value):
    return f"--{limit.replace('_', '-')} {value}"


def assert_same_job(node, command):
    """Only a command knows its file, and so its exact size."""
    assert {**command, "bytes": node.report["bytes"]} == command | node.report
    assert_same_file(node.lora, command)


def assert_same_file(made, command):
    saved = run_node("Save", lora=made).report
    assert Path(saved["output"]).read_bytes() == Path(command["output"]).read_bytes()
    return saved


def test_inspect(command):
    node = run_node("Analyse", lora=loaded(A)).report
    assert node == command(f"inspect {A}") == ls.inspect(ls.load(A))


def test_compare(command):
    node = run_node("Compare", lora_1=loaded(A), lora_2=loaded(B)).report
    assert node == command(f"compare {A} {B}") == ls.compare([ls.load(A), ls.load(B)])


@pytest.mark.parametrize("dtype", ["keep", "fp8"])
@pytest.mark.parametrize(("limit", "value"), LIMITS)
def test_resize(command, stored, limit, value, dtype):
    node = run_node("Resize", lora=loaded(A), limit=limit, value=value, dtype=dtype)
    chosen = "" if dtype == "keep" else f"--dtype {dtype}"
    printed = command(f"resize {A} -o {OUT} {flag(limit, value)} {chosen}")
    _, returned = ls.resize(ls.load(A), **{limit: value}, dtype=DTYPES.get(dtype, stored))
    assert node.report == returned
    assert_same_job(node, printed)


@pytest.mark.parametrize("method", ["sum", "procrustes", "tsv", "ties", "mean"])
def test_merge_to_a_limit(command, stored, method):
    inputs = {"lora_1": loaded(A), "lora_2": loaded(B)}
    node = run_node("Merge", **inputs, method=method, limit="max_error", value=0.1)
    printed = command(f"merge {A} {B} -o {OUT} --method {method} --max-error 0.1")
    _, returned = ls.merge([ls.load(A), ls.load(B)], method=method, max_error=0.1, dtype=stored)
    assert node.report == returned
    assert_same_job(node, printed)


def test_merge_with_a_moving_average_of_matched_strengths(command, stored):
    options = {"method": "mean", "ema": 0.5, "match_strengths": True}
    node = run_node("Merge", lora_1=loaded(A), lora_2=loaded(B), **options, limit="rank", value=4)
    printed = command(f"merge {A} {B} -o {OUT} --method mean --ema 0.5 --match-strengths --rank 4")
    assert node.report == ls.merge([ls.load(A), ls.load(B)], **options, rank=4, dtype=stored)[1]
    assert_same_job(node, printed)


def test_a_whole_merge_leaves_the_rounding_to_save(command):
    node = run_node("Merge", lora_1=loaded(A), lora_2=loaded(B))
    assert node.report == ls.merge([ls.load(A), ls.load(B)])[1]
    exact = command(f"merge {A} {B} -o {OUT} --dtype fp32")
    assert {**exact, "bytes": None} == exact | node.report
    printed = command(f"merge {A} {B} -o {OUT} --force")
    saved = run_node("Save", lora=node.lora).report
    assert math.hypot(node.report["error"], saved["error"]) == pytest.approx(
        printed["error"], rel=0.02
    )


def test_align(command):
    node = run_node("Align", lora=loaded(A), reference=loaded(B))
    printed = command(f"align {A} --to {B} -o {OUT}")
    assert node.report == ls.align(ls.load(A), ls.load(B))[2]
    assert assert_same_file(node.aligned, printed)["error"] == printed["error"]
    exact = command(f"align {A} --to {B} -o exact.safetensors --dtype fp32")
    assert exact == exact | node.report


@pytest.mark.parametrize(("limit", "value"), LIMITS[::2])
def test_extract(command, limit, value):
    names = {"base": BASE.removeprefix("models/"), "tuned": TUNED.removeprefix("models/")}
    node = run_node("ExtractFiles", **names, limit=limit, value=value, max_rank=0)
    printed = command(f"extract {BASE} {TUNED} -o {OUT} {flag(limit, value)}")
    assert_same_job(node, printed)
    # The function rounds while it cuts, once it is told the dtype; the others round afterwards.
    _, returned = ls.extract(BASE, TUNED, **{limit: value}, dtype=node.lora.dtype)
    assert returned["error"] == pytest.approx(printed["error"], rel=1e-3)
    assert [x["rank"] for x in returned["layers"]] == [x["rank"] for x in printed["layers"]]


def test_dora_to_lora(command, monkeypatch):
    monkeypatch.setattr("lora_spectra.nodes.dora_to_lora.PatchedWeights", lambda *_: BASE)
    host = HostModel(read_model(BASE), {})
    monkeypatch.setattr("lora_spectra.nodes.dora_to_lora.describe", lambda *_: host)
    node = run_node("DoraToLora", lora=loaded(DORA), model=object(), limit="rank", value=4)
    printed = command(f"resize {DORA} --base {BASE} -o {OUT} --rank 4") | {
        "command": "dora_to_lora"
    }
    dora = ls.load(DORA)
    _, returned = ls.dora_to_lora(dora, BASE, rank=4, dtype=dora.dtype)
    assert node.report == returned
    assert_same_job(node, printed)


def test_bake(command):
    inputs = {"lora_1": loaded(A), "lora_2": loaded(DORA), "weights": "0.7, 0.5", "dtype": "bf16"}
    name = BASE.removeprefix("models/")
    node = run_node("Bake", checkpoint=name, filename_prefix="x", **inputs).report
    printed = command(f"bake {BASE} {A} {DORA} -o {OUT} --weights 0.7 0.5 --dtype bf16")
    loras = [ls.load(A), ls.load(DORA)]
    returned = ls.bake(BASE, loras, "own.safetensors", [0.7, 0.5], dtype=torch.bfloat16)
    reports = node, printed, returned
    assert len({Path(x.pop("output")).read_bytes() for x in reports}) == 1
    assert reports[0] == reports[1] == reports[2]


def test_convert(command):
    scaled = run_node("BlockWeights", lora=loaded(A), strength_model=0.7, blocks="qkv=2").lora
    node = run_node("Save", lora=scaled, dtype="fp16", dialect="kohya").report
    scaling = "--strength-model 0.7 --blocks qkv=2"
    printed = command(f"convert {A} -o {OUT} {scaling} --dtype fp16 --dialect kohya")
    scaled = ls.reweight(ls.load(A), strength_model=0.7, blocks={"qkv": 2})
    returned = ls.save(scaled, "own.safetensors", dtype=torch.float16, dialect="kohya")
    reports = node, printed | {"command": "save"}, returned
    assert len({Path(x.pop("output")).read_bytes() for x in reports}) == 1
    assert reports[0] == reports[1] == reports[2]
