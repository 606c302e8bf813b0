import pytest
import tiny_loras
import torch
from tiny_loras import distance, weighted_sum

from lora_spectra import LoraError


@pytest.mark.parametrize(
    ("limit", "value", "max_rank", "top_rank"),
    [("rank", 3.0, 0, 3), ("rank", 5.0, 2, 2), ("energy", 0.999, 4, 4), ("max_error", 0.3, 4, 4)],
)
def test_resize_reports_its_true_error(run, load, loras, deltas, limit, value, max_rank, top_rank):
    out = run("Resize", lora=load("a"), limit=limit, value=value, max_rank=max_rank)
    error = distance(deltas(out.lora), tiny_loras.deltas(loras / "a.safetensors"))
    assert out.report["error"] == pytest.approx(error, abs=1e-5)
    assert max(layer.rank for layer in out.lora.layers.values()) == top_rank
    assert f"{error:.1%} error" in out.panel["title"]


@pytest.mark.parametrize("dtype", ["keep", "fp16"])
def test_every_point_that_can_be_dragged_to_is_what_the_next_run_gives(run, load, dtype):
    lora = load("a")
    curves = run("Resize", lora=lora, dtype=dtype).panel["views"][0]
    assert len(curves["size_curve"]) > 20
    cuts = [(point, "size_mb", point["bytes"] / 1e6) for point in curves["size_curve"]]
    for point, limit, value in cuts + [(p, "rank", p["rank"]) for p in curves["rank_curve"]]:
        out = run("Resize", lora=lora, limit=limit, value=value, dtype=dtype)
        wanted = {"bytes": point["bytes"], "error": pytest.approx(point["error"], abs=1e-6)}
        assert out.panel["views"][0]["chosen"] == wanted
        assert run("Save", lora=out.lora).report["bytes"] <= point["bytes"]


def test_align_changes_no_delta_and_shows_the_agreement(run, load, loras, deltas):
    out = run("Align", lora=load("a"), reference=load("b"))
    assert distance(deltas(out.aligned), tiny_loras.deltas(loras / "a.safetensors")) < 1e-5
    assert distance(deltas(out.reference), tiny_loras.deltas(loras / "b.safetensors")) < 1e-5
    before, after = out.panel["views"][0]["choices"][0]["values"]
    assert after == [block["agreement_after"] for block in out.report["blocks"]]
    assert all(old < new for old, new in zip(before, after, strict=True))


def test_merge_takes_sockets_in_their_numeric_order(run, load, loras, deltas):
    sockets = {"lora_10": load("c"), "lora_1": load("a"), "lora_3": load("b")}
    out = run("Merge", weights="0.5, -1 2", **sockets)
    files = [loras / f"{name}.safetensors" for name in "abc"]
    assert distance(deltas(out.lora), weighted_sum(*zip(files, [0.5, -1, 2], strict=True))) < 1e-5


@pytest.mark.parametrize("method", ["sum", "procrustes", "tsv", "ties"])
def test_merge_passes_on_its_method_and_limit(run, load, deltas, method):
    from lora_spectra import merge

    a, b = load("a"), load("b")
    out = run("Merge", lora_1=a, lora_2=b, method=method, density=0.5, limit="rank", value=2.0)
    wanted, _ = merge([a, b], method=method, density=0.5, rank=2)
    assert distance(deltas(out.lora), deltas(wanted)) < 1e-6
    assert [view["tab"] for view in out.panel["views"]] == ["Spectra", "Error"]


@pytest.mark.parametrize("weights", ["1", "1, 2, 3", "0,7 0,3", "one two", "nan 1"])
def test_merge_refuses_weights_that_it_cannot_read(run, load, weights):
    with pytest.raises(LoraError, match="weight"):
        run("Merge", lora_1=load("a"), lora_2=load("b"), weights=weights)


def test_merge_with_nothing_connected_says_so(run):
    with pytest.raises(LoraError, match="LoRA"):
        run("Merge")


def test_block_weights_multiply_the_strength_of_their_side(run, loras, load, deltas):
    layers = tiny_loras.LAYERS | tiny_loras.TEXT_LAYER
    whole = tiny_loras.deltas(loras / tiny_loras.write(loras / "both.safetensors", 5, layers))
    blocks = "double_blocks.0=0.5\nimg_mlp=0"
    out = run("BlockWeights", lora=load("both"), strength_model=2, strength_clip=3, blocks=blocks)
    wanted = {stem: whole[stem] * w for stem, w in zip(layers, [1, 1, 0, 2, 3], strict=True)}
    assert distance(deltas(out.lora), wanted) < 1e-6


def test_a_pattern_that_matches_nothing_lists_the_blocks(run, load):
    with pytest.raises(LoraError, match=r"double_blocks\.0, single_blocks\.0"):
        run("BlockWeights", lora=load("a"), blocks="middle_block=1")


def test_no_node_changes_its_input(run, load):
    a, b = load("a"), load("b")
    before = {key: x.clone() for key, x in run("ToLoraModel", lora=a).lora_model.items()}
    run("Resize", lora=a, value=2.0, dtype="bf16")
    run("Align", lora=a, reference=b)
    run("Merge", lora_1=a, lora_2=b, weights="2, 3")
    run("BlockWeights", lora=a, strength_model=0.5)
    run("Save", lora=a, dtype="fp16")
    torch.testing.assert_close(run("ToLoraModel", lora=a).lora_model, before, rtol=0, atol=0)


def test_work_shows_progress_and_can_be_cancelled(run, load, comfy):
    lora = load("a")
    run("Resize", lora=lora)
    done, total = comfy.utils.updates[-1]
    assert done == total > 0
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        run("Resize", lora=lora)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_work_on_the_gpu_leaves_no_memory_held(run, load, monkeypatch):
    monkeypatch.setattr("lora_spectra.lora.runtime.devices._GPU_START_SECONDS", -1)
    run("Merge", lora_1=load("a"), lora_2=load("b"))  # libraries keep their workspaces
    before = torch.cuda.memory_allocated()
    out = run("Merge", lora_1=load("a"), lora_2=load("c"))
    assert out.report["device"].startswith("cuda")
    assert torch.cuda.memory_allocated() == before


def test_resize_counts_its_saving_from_the_file_as_it_came(run, load, loras):
    size = (loras / "a.safetensors").stat().st_size
    panel = run("Resize", lora=load("a"), value=8.0, dtype="fp16").panel
    assert panel["title"].startswith(f"a.safetensors: {size / 1e6:.2f} MB → ")
    assert panel["views"][0]["chosen"]["bytes"] < 0.6 * size
    assert panel["views"][0]["bytes"] == pytest.approx(size, rel=0.02)


def test_resize_does_not_pass_off_an_8_bit_file_as_lossless(run, load):
    out = run("Resize", lora=load("a"), value=8.0, dtype="fp8")
    assert out.panel["title"].endswith("0.0% error before rounding to fp8")
    assert run("Save", lora=out.lora).report["error"] > 0.01


def test_resize_says_when_plain_factors_outgrow_a_lokr(run):
    lora = run("FromLoraModel", lora_model=tiny_loras.lokr()).lora
    assert run("Resize", lora=lora, value=16.0).panel["title"].endswith("larger than before")
    assert run("Resize", lora=lora, limit="max_error", value=0.1).panel["title"].endswith("error")


@pytest.mark.parametrize(
    ("method", "limit", "ending"),
    [
        ("sum", "none", "MB, exact"),
        ("procrustes", "none", " MB"),
        ("sum", "rank", "from the limit"),
    ],
)
def test_merge_calls_only_a_whole_sum_exact(run, load, method, limit, ending):
    inputs = {"lora_1": load("a"), "lora_2": load("b"), "weights": "0.7 0.3", "value": 2.0}
    panel = run("Merge", method=method, limit=limit, **inputs).panel
    assert panel["title"].endswith(ending)
    assert "(0.7, 0.3)" in panel["views"][0]["answer"]
