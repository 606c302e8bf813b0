"""What the user docs of each release show, and what users stored with it.

`surface.txt` gains the new names at each release, and never loses or alters a line. The files
beside it were saved by the release in their name, and are never made again.
"""

import json
from pathlib import Path

import graphs
import pytest
import stub_comfy
import surface
import tiny_loras
import torch
from planted import randn
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.cli import main

HERE = Path(__file__).parent
STORED = HERE / "saved-0.1.0.safetensors"
RECIPE = "lora_spectra_recipe"
OUT = "-o out.safetensors --force"
# Their inputs leave no list of objects empty, and no field null.
COMMANDS = {
    "inspect": "inspect a.sft",
    "resize": f"resize a.sft {OUT} --max-error 0.2",
    "align": f"align a.sft --to b.sft {OUT} --reference-out second.safetensors",
    "merge": f"merge a.sft b.sft {OUT} --method procrustes --max-error 0.2",
    "compare": "compare a.sft a.sft",
    "convert": f"convert a.sft {OUT}",
    "extract": f"extract base.sft tuned.sft {OUT} --max-error 0.2",
    "demo": "demo",
    "inspect folder": "inspect loras",
    "resize folder": "resize loras -o smaller --rank 1",
    "compare folder": "compare loras",
    "scan": "scan loras --index index.db",
    "similar": "similar a.sft --in loras --index index.db",
    "history": "history a.sft a.sft a.sft",
    "bake": "bake base.sft a.sft -o baked.safetensors",
    "check": "check a.sft",
    "resize in place": "resize loras -o loras --rank 1 --force",
    "restore": "restore loras",
}
WHOLE_REPORTS = ("files", "groups", "steps")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    stub_comfy.install(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)


def write_inputs():
    a, stem = tiny_loras.tensors(0), min(tiny_loras.LAYERS)
    a[f"{stem}.lora_up.weight"][0] *= 100  # a dominant channel
    base = {f"{key}.weight": randn(0, *shape) for key, shape in tiny_loras.LAYERS.items()}
    tuned = {f"{key}.weight": base[f"{key}.weight"] + x for key, x in tiny_loras.deltas(a).items()}
    dora = a | {f"{stem}.dora_scale": torch.ones(1, 128)}
    files = {"a": a, "b": tiny_loras.tensors(1), "base": base, "tuned": tuned, "dora": dora}
    Path("loras").mkdir()
    for name, tensors in (files | {"loras/a": a, "loras/copy": a}).items():
        save_file({key: x.float() for key, x in tensors.items()}, f"{name}.sft")
    Path("loras/empty.sft").touch()


def printed_reports(capsys):
    for name, command in COMMANDS.items():
        main([*command.split(), "--json"])
        yield from surface.fields(name, json.loads(capsys.readouterr().out), WHOLE_REPORTS)


def returned_reports_and_recipes():
    a, b = ls.load("a.sft"), ls.load("b.sft")
    plain, made_plain = ls.dora_to_lora(ls.load("dora.sft"), "base.sft", max_error=0.5)
    extracted, found = ls.extract("base.sft", "tuned.sft", max_error=0.2)
    aligned, _, turned = ls.align(ls.reweight(a, blocks={"qkv": 2}), b)
    merged, joined = ls.merge([plain, extracted, aligned], method="ties", rank=4, energy=0.9)
    resized, cut = ls.resize(merged, size_mb=0.03)
    saved = ls.save(resized, "all.safetensors", dtype=torch.float16)
    for x in (ls.inspect(a), cut, turned, joined, ls.compare([a, b]), found, made_plain, saved):
        yield f"{x['command']}() reports: {' '.join(sorted(x))}"
    recipe = json.loads(metadata_of("all.safetensors")[RECIPE])
    yield from surface.fields(f"recipe format {recipe['format']}", recipe, ["steps"])
    for step in recipe["steps"]:
        yield from surface.fields(f"recipe step {step['command']}", step, ["blocks"])


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_every_public_name_that_was_promised_is_kept(capsys):
    write_inputs()
    today = [
        *surface.python(),
        *surface.command_line(),
        *printed_reports(capsys),
        *returned_reports_and_recipes(),
        *surface.nodes(),
    ]
    Path("surface.txt").write_text("\n".join([*today, ""]), "utf-8")
    promised = (HERE / "surface.txt").read_text("utf-8").splitlines()
    broken = [x for x in promised if x not in today and not any(surface.grew(x, y) for y in today)]
    assert not broken, f"today's are in {Path('surface.txt').resolve()}"

    # A stored workflow has its values in the order of the inputs, and none for a new input.
    inputs = surface.node_inputs(today)
    for (node, group), names in surface.node_inputs(promised).items():
        own = inputs[node, group]
        assert names == (own if group == "required" else own[: len(names)]), node


def test_a_line_may_gain_at_its_end_and_never_lose():
    assert surface.grew("f(a, *, b=1)", "f(a, *, c=2, b=1)") and surface.grew("m x|y", "m x|y|z")
    for new in ("f(a, c=2, *, b=1)", "f(a, *, b=2)", "f(a, *, c=2)"):
        assert not surface.grew("f(a, *, b=1)", new)
    assert not surface.grew("m x|y", "m z|x|y")


def test_a_file_of_the_first_release_opens_with_all_that_a_lora_promises():
    lora = ls.load(STORED)
    assert (lora.name, lora.dtype, lora.notes[1:]) == (STORED.name, torch.float16, ())
    assert lora.metadata["modelspec.trigger_phrase"] == "ink"
    assert (list(lora.vectors), list(lora.carried)) == (["blocks.0.q.bias"], ["emb_params"])
    wanted = tiny_loras.deltas(STORED)
    assert len(lora.layers) == len(wanted) == 2
    for name, layer in lora.layers.items():
        pair, delta = layer.low_rank(), wanted[f"diffusion_model.{name}"].float()
        assert (layer.shape, layer.rank) == (delta.shape, 2)
        torch.testing.assert_close(layer.dense(), delta)
        torch.testing.assert_close(pair.scale * pair.up.float() @ pair.down.float(), delta)

    steps = json.loads(metadata_of(STORED)[RECIPE])["steps"]
    assert [step["command"] for step in steps] == ["reweight", "align", "merge", "resize", "save"]
    ls.save(ls.resize(lora, rank=1, dtype=torch.float32)[0], "again.safetensors")
    assert list(ls.load("again.safetensors").recipe[:-1]) == steps


def test_a_file_of_the_third_release_opens_with_its_recipe_and_its_calibration(capsys):
    path = HERE / "saved-0.3.0.safetensors"
    lora, wanted = ls.load(path), tiny_loras.deltas(path)
    for layer, delta in zip(lora.layers.values(), wanted.values(), strict=True):
        torch.testing.assert_close(layer.dense(), delta.float())
    assert not main(["inspect", str(path)])
    printed = capsys.readouterr().out
    assert "a.safetensors had the hash 1100826c460f3a37" in printed
    assert "merge a.safetensors b.safetensors --method sum --weights 1.0 -0.5" in printed

    # The calibration names its LoRA by a hash, so this also pins how that hash is made.
    _, report = ls.resize(ls.load_calibration(lora, f"{path}.calibration"), rank=2)
    errors = [layer["effect_error"] for layer in report["layers"]]
    assert errors == pytest.approx([0.11505, 0.14850], abs=1e-4)  # as that release reported them


@pytest.mark.parametrize("recipe", ['{"format":2,"steps":[{}]}', '{"format":1,"steps":[1]}', "{"])
def test_a_recipe_that_cannot_be_read_is_named_and_the_weights_open(recipe):
    save_file(load_file(STORED), "later.safetensors", {RECIPE: recipe})
    lora = ls.load("later.safetensors")
    assert (len(lora.layers), lora.recipe) == (2, ())
    assert "recipe" in ls.inspect(lora)["notes"][-1]


def test_an_error_has_its_fields():
    with pytest.raises(ValueError) as caught:
        ls.reweight(ls.load(STORED), blocks={"nothing": 1})
    error = caught.value
    assert isinstance(error, ls.LoraError) and error.layer is None
    assert str(error) == f"{error.file}: {error.cause}" and error.file == STORED.name


def test_a_workflow_of_the_first_release_still_runs():
    loras = Path("models", "loras")
    loras.mkdir(parents=True)
    for seed, name in enumerate("abc"):
        tiny_loras.write(loras / f"{name}.safetensors", seed)
    workflow = HERE / "workflow-0.1.0.json"
    prompt = graphs.from_workflow(workflow, lambda name: ls.NODE_CLASS_MAPPINGS[name].INPUT_TYPES())
    outputs = {}
    for key, saved in sorted(prompt.items()):
        values = {
            name: outputs[x[0]][x[1]] if isinstance(x, list) else x
            for name, x in saved["inputs"].items()
        }
        kind = saved["class_type"].removeprefix("LoraSpectra")
        outputs[key] = list(vars(graphs.run_node(kind, **values)).values())
    got = tiny_loras.deltas(Path("output", "loras", "pinned_00001_.safetensors"))
    parts = zip([loras / f"{name}.safetensors" for name in "abc"], [1, 0.5, -1], strict=True)
    assert 0.05 < tiny_loras.distance(got, tiny_loras.weighted_sum(*parts)) <= 0.1
