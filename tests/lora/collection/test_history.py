import json
import os
from dataclasses import replace
from pathlib import Path

import planted
import pytest
import torch

import lora_spectra as ls

SETTLING = [0.3, 0.6, 0.85, 0.98, 0.99, 1.0]


def checkpoint(share, **fields):
    """Its up factors have grown, and turned, this share of the way."""
    end, start = planted.lora(1), planted.lora(2)
    layers = {
        name: replace(x, up=share * (share * x.up + (1 - share) * start.layers[name].up))
        for name, x in end.layers.items()
    }
    return replace(end, layers=layers, **fields)


def flat(lora, block=""):
    return torch.cat([x.flatten() for key, x in planted.deltas(lora).items() if block in key])


def test_the_figures_are_those_of_the_dense_changes(run):
    loras = [checkpoint(share) for share in SETTLING]
    for n, lora in enumerate(loras):
        ls.save(lora, f"lib/run-{5 * n + 5}.safetensors")
    report = run("history lib --json --html page.html")
    assert report == ls.history([f"lib/{name}" for name in report["inputs"][::-1]])
    for n, (step, lora) in enumerate(zip(report["steps"], loras, strict=True)):
        assert step["file"] == f"run-{5 * n + 5}.safetensors"
        cosine = torch.cosine_similarity(flat(lora), flat(loras[-1]), dim=0)
        assert step["cosine_to_last"] == pytest.approx(float(cosine), abs=1e-5)
        for figures, block in [(step, ""), *((x, x["name"]) for x in step["blocks"])]:
            now, before = flat(lora, block), flat(loras[n - 1], block) if n else 0
            assert figures["norm"] == pytest.approx(float(now.norm()), rel=1e-5)
            assert figures["change"] == pytest.approx(float((now - before).norm()), rel=2e-3)
    assert report["settled"] == "run-20.safetensors"
    assert "settled at run-20" in run("history lib")


def test_a_run_at_an_even_pace_has_not_settled_however_often_it_was_saved():
    loras = [ls.reweight(planted.lora(1), strength_model=n) for n in range(1, 31)]
    assert ls.history(loras)["settled"] is None


@pytest.mark.parametrize(
    ("names", "metadata", "by"),
    [
        ("v2-000009 v2-000010 v2", lambda n: {}, "name"),
        ("hero-000001|hero-000003 (1)|hero-000004", lambda n: {}, "name"),
        ("step-9/lora step-10/lora step-100/lora", lambda n: {}, "name"),
        ("c3 b2 a1", lambda n: {"ss_steps": str(50 * n + 50), "ss_epoch": "1"}, "step"),
        ("c3 b2 a1", lambda n: {"ss_steps": "None", "ss_epoch": str(n + 9)}, "epoch"),
        ("c b a", lambda n: {"training_info": json.dumps({"step": 250 * n})}, "step"),
        ("a1 a2 a3", lambda n: {"ss_steps": "9"} if n else {}, "name"),
    ],
)
def test_the_order_is_that_of_the_training(names, metadata, by):
    files = [f"{name}.safetensors" for name in names.split("|" if "|" in names else " ")]
    for n, file in enumerate(files):
        ls.save(checkpoint(SETTLING[n], metadata=metadata(n)), f"lib/{file}")
    report = ls.history([f"lib/{files[n]}" for n in (2, 0, 1)])
    assert ([x["file"] for x in report["steps"]], report["ordered_by"]) == (files, by)
    assert not report["warnings"]


def test_an_unknown_order_is_said_and_another_model_refused():
    a, b = checkpoint(1, name="b"), checkpoint(0.5, name="a")
    report = ls.history([a, b])
    assert report["inputs"] == ["b", "a"] and "order" in report["warnings"][0]
    for loras in ([a], [a, planted.lora(3, shapes=((50, 50),))]):
        with pytest.raises(ls.LoraError):
            ls.history(loras)


def test_the_files_with_which_a_trainer_resumes_are_left_out(run):
    names = ["ink-000001", "ink-000002", "ink"]
    for share, name in zip((0.5, 0.8, 1, 0.5), [*names, "ink-000001-state/model"], strict=True):
        ls.save(checkpoint(share), f"lib/{name}.safetensors")
    for name in ("optimizer.pt", "ink-000001-state/scheduler.bin", "ink-000003.safetensors"):
        Path("lib", name).write_bytes(b"not finished")
    wanted = [f"{name}.safetensors" for name in names]
    report = run("history lib --json")
    assert report["inputs"] == wanted
    assert [x.split()[0] for x in report["warnings"]] == ["ink-000003.safetensors"]
    Path("lib/ink-000003.safetensors").unlink()
    assert ls.history([x for x in Path("lib").rglob("*") if x.is_file()])["inputs"] == wanted


def test_the_checkpoints_inside_a_final_adapter_are_found():
    for share, name in ((1, "run7"), (0.5, "run7/checkpoint-90"), (0.8, "run7/checkpoint-100")):
        ls.save(checkpoint(share), f"lib/{name}/")
        Path("lib", name, "training_args.bin").touch()
    report = ls.history("lib/run7")
    assert report["inputs"] == ["run7/checkpoint-90", "run7/checkpoint-100", "run7"]
    assert not report["warnings"]


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        ("wan2.2_0250_high_noise wan2.2_0500_high_noise wan2.2_0250_low_noise", None),
        ("ink_HIGH ink_LOW", None),
        ("ink_v1-01 ink_v1-02 ink_v2-01 ink_v2-02", None),
        ("one/ink-10 one/ink-30 two/ink-20 two/ink-40", None),
        ("ink-1 ink-2 ink-2(1)", None),
        ("a b c", (100, 200, 200)),
    ],
)
def test_two_runs_are_refused_even_if_their_weights_are_alike(run, names, steps):
    for n, name in enumerate(names.split()):
        metadata = {"ss_steps": str(steps[n])} if steps else {}
        ls.save(checkpoint(SETTLING[n], metadata=metadata), f"lib/{name}.safetensors")
    assert "more than one run" in run("history lib", 1)


def test_two_runs_are_refused_even_if_their_names_are_alike():
    loras = [checkpoint(0.5, name="x1"), checkpoint(1, name="x2"), planted.lora(7, name="x3")]
    with pytest.raises(ls.LoraError, match=r"more than one run: x2 and x3"):
        ls.history(loras)
    assert "not checkpoints of one run" in ls.history(loras[1:])["warnings"][0]


@pytest.mark.skipif(os.name != "nt", reason="only Windows has drives")
def test_checkpoints_on_two_drives_are_refused():
    with pytest.raises(ls.LoraError, match="on the drives C: and D:"):
        ls.history(["c:/ink-1.safetensors", "D:/ink-2.safetensors"])
