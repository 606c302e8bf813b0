"""LoRA Stack in a real ComfyUI. Float64 and ComfyUI's own loaders are the judges."""

import json
import time

import pytest
import tiny_loras
import torch
from browser import expect
from graphs import node
from host import RunError, wait_for
from planted import randn
from safetensors.torch import load_file, save_file

FLUX, QKV, MLP = ["flux", 0], "double_blocks.0.img_attn.qkv", "double_blocks.0.img_mlp.0"
NORM = "double_blocks.0.img_attn.norm.key_norm"


def flux(name="base.safetensors", weight_dtype="default"):
    return node("UNETLoader", unet_name=name, weight_dtype=weight_dtype)


def stack(*rows, model=FLUX, **others):
    """Each row is a file's stem and its strength, and may have further settings."""
    listed = [
        {"file": f"{name}.safetensors", "strength": strength, **(more[0] if more else {})}
        for name, strength, *more in rows
    ]
    return node("Stack", model=model, rows=json.dumps(listed), **others)


def loaders(*rows, model=FLUX):
    """The same rows in a chain of ComfyUI's own loaders, which ends in the node "model"."""
    graph = {}
    for i, (name, strength) in enumerate(rows, 1):
        inputs = {"model": model, "lora_name": f"{name}.safetensors", "strength_model": strength}
        graph[key := "model" if i == len(rows) else f"loader {i}"] = node(
            "LoraLoaderModelOnly", **inputs
        )
        model = [key, 0]
    return graph


@pytest.fixture(scope="module")
def changes(server):
    """Writes LoRAs of other kinds. Gives each file's dense changes, by the path of the weight."""
    folder, stem = server.base / "models" / "loras", f"diffusion_model.{MLP}"
    slices = {f"transformer.transformer_blocks.0.attn.to_{x}": (128, 128) for x in "qv"}
    sliced = tiny_loras.tensors(7, slices, rank=3)
    q, v = tiny_loras.deltas(sliced).values()
    outer, inner, bias = randn(0, 8, 4), 0.02 * randn(1, 64, 32), randn(2, 512)
    plain = tiny_loras.tensors(8, {stem: (512, 128)})
    files = {
        "sliced": sliced,
        "lokr": {f"{stem}.lokr_w1": outer, f"{stem}.lokr_w2": inner, f"{stem}.diff_b": bias},
        "dora": plain | {f"{stem}.dora_scale": randn(3, 1, 128).abs() + 1},
        "norm": plain | {f"diffusion_model.{NORM}.diff": randn(4, 128)},
        "stray": plain
        | tiny_loras.tensors(9, {"diffusion_model.double_blocks.7.img_mlp.0": (512, 128)}),
        "ignored": {
            key.replace("diffusion_model.", "base_model.model."): x for key, x in plain.items()
        },
        "plain": plain,
        "scalar": plain | {f"{stem}.scalar": torch.tensor(0.5)},
        "bundle": plain | {"bundle_emb.ink.emb_params": randn(6, 2, 8)},
        "replacing": plain | {"diffusion_model.absent.set_weight": randn(5, 128)},
    }
    for name, tensors in files.items():
        save_file(
            {key: x.contiguous() for key, x in tensors.items()}, folder / f"{name}.safetensors"
        )
    found = {
        name: {
            k.removeprefix("diffusion_model."): x
            for k, x in tiny_loras.deltas(folder / f"{name}.safetensors").items()
        }
        for name in "ab"
    }
    lokr = {MLP: torch.kron(outer, inner).double(), f"{MLP}.bias": bias.double()}
    return found | {"sliced": {QKV: torch.cat([q, 0 * q, v])}, "lokr": lokr}


@pytest.fixture
def sample(ask, changes):
    """What `probe_sampled` sees while it samples with a graph's node "model"."""

    def sample(steps=2, trouble="", **graph):
        seen = ask(
            "sampled", {"flux": flux()} | graph, model=["model", 0], steps=steps, trouble=trouble
        )
        return seen | {"latent": torch.tensor(seen["latent"])}

    return sample


@pytest.fixture
def same(sample):
    """Whether two runs agree, measured by how far the second is from the bare model's."""
    bare = sample(model=flux())["latent"]

    def same(got, wanted):
        distance, effect = (
            (got["latent"] - wanted["latent"]).norm(),
            (wanted["latent"] - bare).norm(),
        )
        return effect > 0 and distance < 5e-3 * effect  # On a GPU, ComfyUI patches in fp16.

    return same


FORMATS = ["float", "bf16", "fp8", "float8_e4m3fn", "int8_tensorwise", "nvfp4", "mxfp8"]


@pytest.mark.parametrize("kind", FORMATS)
def test_each_layer_gains_the_weighted_sum_in_any_format(server, ask, quantised, changes, kind):
    rows = [("a", 0.7), ("b", -1.3), ("sliced", 2), ("lokr", 0.5)]
    base = server.base / "models" / "diffusion_models" / "base.safetensors"
    model = {
        "float": flux,
        "bf16": lambda: node("probe_bf16_model", path=str(base)),
        "fp8": lambda: flux(weight_dtype="fp8_e4m3fn"),
    }.get(kind, lambda: flux(quantised(kind)))()
    path, names = server.base / f"{kind}-layers.safetensors", " ".join(tiny_loras.SHAPES)
    ask(
        "write_layers",
        {"flux": model, "stack": stack(*rows)},
        model=["stack", 0],
        names=names,
        path=str(path),
    )
    seen = load_file(path)
    for name in tiny_loras.SHAPES:
        x, bare, got = (seen[f"{name} {part}"] for part in ("input", "bare", "output"))
        delta, bias = (
            sum(w * changes[k].get(key, 0) for k, w in rows) for key in (name, f"{name}.bias")
        )
        change = x.double() @ delta.T + bias
        wanted = bare.double() + change
        assert change.norm() > 0.1 * wanted.norm()
        assert (got - wanted).norm() < 4 * torch.finfo(got.dtype).eps * wanted.norm()


def test_it_samples_as_comfyuis_loaders_do_and_a_new_strength_patches_nothing(sample, same):
    bare = sample(model=flux())
    for rows in ([("a", 1), ("b", 0.5), ("sliced", 1)], [("a", 0.2), ("lokr", -1), ("c", 1)]):
        got = sample(model=stack(*rows))
        assert (got["patched"], got["weights"], got["hooks left"]) == ([], bare["weights"], 0)
        assert same(got, sample(**loaders(*rows)))
    patched = sample(model=stack(*rows, mode="patch the weights"))
    assert len(patched["patched"]) == 5 and same(patched, got)


def test_the_factors_stay_for_the_next_run_until_comfyui_wants_the_memory(server, ask, sample):
    first, second = (sample(model=stack(("plain", x)))["factors"] for x in (0.6, 0.7))
    assert first == second and [size for _, size in first] == [4 * 8 * (512 + 128)]
    server.request("/free", {"unload_models": True})
    graph = {"flux": flux(), "model": stack(("plain", 0.7))}
    wait_for(lambda: not ask("held_factors", graph, nonce=str(time.time())), timeout=20)


def test_what_cannot_be_a_branch_is_patched_once(sample, same):
    first, second = (sample(model=stack(("norm", 0.8), ("a", x))) for x in (1, 0.3))
    assert first["patched"] == second["patched"] == [f"{NORM}.weight"]
    assert first["weights"] == second["weights"]
    assert same(second, sample(**loaders(("norm", 0.8), ("a", 0.3))))
    assert sample(model=stack(("norm", 0.5), ("a", 0.3)))["weights"] != first["weights"]


def test_a_dora_sees_the_rows_before_it(sample, same):
    rows = ("a", 1), ("dora", 0.9), ("b", 1)
    wanted = sample(**loaders(*rows))
    got = sample(model=stack(*rows))
    assert got["patched"] == [f"{MLP}.weight"] and same(got, wanted)
    chain = {"first": stack(rows[0]), "dora": loaders(rows[1], model=["first", 0])["model"]}
    assert same(sample(**chain, model=stack(rows[2], model=["dora", 0])), wanted)


@pytest.mark.parametrize("trouble", ["direct", "compiled"])
def test_a_weight_that_no_hook_reaches_is_patched(sample, same, trouble):
    fresh = {"flux": flux("tuned.safetensors")}  # The stack remembers such weights for each model.
    got = sample(**fresh, model=stack(("b", 1)), trouble=trouble)
    assert len(got["patched"]) == (1 if trouble == "direct" else 4)
    assert same(got, sample(**fresh, **loaders(("b", 1)))) and got["hooks left"] == 0


def test_a_range_of_steps_scales_the_branch(sample, same):
    row = ("plain", 2, {"start": 0.1, "end": 0.75, "fade": 0.3})
    levels = sample(steps=4, model=stack(row))["change"]
    whole = sample(steps=4, model=stack(("plain", 2)))["change"]
    assert levels == pytest.approx([0, 0.5 * whole[1], 5 / 6 * whole[2], 0], rel=0.02)
    with pytest.raises(RunError, match=rf"norm.safetensors: layer {NORM}.*range of steps"):
        sample(model=stack(("norm", 1, {"end": 0.5})))


def test_a_cancelled_run_leaves_nothing_behind(server, sample, ask, same):
    graph = {"flux": flux(), "model": stack(("a", 1))}
    probe = node("probe_sampled", model=["model", 0], steps=3, trouble="cancel")
    assert (
        "execution_interrupted" in server.finished(server.queue(graph | {"probe": probe}))["events"]
    )
    assert ask("hooks", graph, model=FLUX, nonce="after a cancel") == 0
    assert ask("held_factors", graph, nonce="after a cancel") == []
    assert same(sample(model=stack(("b", 1))), sample(**loaders(("b", 1))))


def test_other_nodes_find_the_loras_in_its_model_and_in_its_joined_lora(ask, changes, sample, same):
    rows = ("a", 0.5), ("sliced", 2), ("lokr", 1)
    graph = {"flux": flux(), "stack": stack(*rows), **loaders(*rows)}
    assert ask("patch_distance", graph, model=["stack", 0], other=["model", 0]) < 1e-6
    graph["joined"] = node("Apply", model=FLUX, lora=["stack", 2])
    assert ask("patch_distance", graph, model=["joined", 0], other=["model", 0]) < 1e-5
    merge = {"model1": ["stack", 0], "model2": FLUX, "ratio": 0.5}
    halved = sample(stack=graph["stack"], model=node("ModelMergeSimple", **merge))
    assert same(halved, sample(**loaders(*((name, x / 2) for name, x in rows))))


def test_sockets_and_other_packs_stacks_join_as_rows(sample, same):
    others = {
        "load": node("Load", lora_name="b.safetensors"),
        "listed": node("probe_stack", entries='[["c.safetensors", 0.4, 0.4]]'),
    }
    rows = [{"socket": "lora_2", "strength": -1}, {"file": "a.safetensors", "on": False}]
    sockets = {"lora_1": ["load", 0], "lora_2": ["load", 0], "lora_stack": ["listed", 0]}
    rows.append({"socket": "lora_1", "strength": 1.5})
    got = sample(**others, model=node("Stack", model=FLUX, rows=json.dumps(rows), **sockets))
    assert same(got, sample(**loaders(("b", 0.5), ("c", 0.4))))


def test_a_row_loads_completely_or_is_refused(server, sample, same):
    wanted = sample(**loaders(("plain", 1)))
    assert same(sample(model=stack(("ignored", 1))), wanted)
    with pytest.raises(RunError, match=r"stray.*double_blocks.7.*Switch on partial"):
        sample(model=stack(("stray", 1)))
    assert same(sample(model=stack(("stray", 1), partial=True)), wanted)
    assert same(sample(model=stack(("scalar", 2))), wanted)
    apply = node("Apply", model=FLUX, lora=["load", 0], strength_model=2)
    assert same(sample(load=node("Load", lora_name="scalar.safetensors"), model=apply), wanted)
    with pytest.raises(RunError, match=r"replacing.*absent.set_weight.*Switch on partial"):
        sample(model=stack(("replacing", 1)))
    outputs = server.run({"flux": flux(), "stack": stack(("replacing", 1), partial=True)})[
        "outputs"
    ]
    [warning] = outputs["stack"]["spectra"][0]["warnings"]
    assert "absent.set_weight" in warning
    for rows, message in {
        '[{"file": "../a.safetensors"}]': "row 1: .* is not in the loras folder",
        '[{}, {"file": "a.safetensors", "strength": "0,7"}]': "row 2: its strength cannot be '0,7'",
        '[{"file": "a.safetensors", "strenght": 1}]': "no setting 'strenght'",
        "[": "not valid JSON",
    }.items():
        with pytest.raises(RunError, match=message):
            server.run({"flux": flux(), "stack": node("Stack", model=FLUX, rows=rows)})


def test_a_control_lora_widens_and_replaces_weights_as_in_comfyuis_loader(server, ask):
    tensors = {
        "img_in.lora_A.weight": randn(0, 2, 128),
        "img_in.lora_B.weight": randn(1, 128, 2),
        "single_blocks.0.norm.key_norm.scale": randn(2, 128),
    }
    save_file(tensors, server.base / "models" / "loras" / "control.safetensors")
    graph = {"flux": flux(), "stack": stack(("control", 0.5)), **loaders(("control", 0.5))}
    assert ask("patch_distance", graph, model=["stack", 0], other=["model", 0]) < 1e-6
    assert not server.run(graph)["outputs"]["stack"]["spectra"][0]["warnings"]


def test_a_bundled_embedding_is_named_as_not_applied(server, changes):
    graph = {"flux": flux(), "load": node("Load", lora_name="bundle.safetensors")}
    graph |= {"stack": stack(("bundle", 1)), "apply": node("Apply", model=FLUX, lora=["load", 0])}
    outputs = server.run(graph)["outputs"]
    for name in ("stack", "apply"):
        [warning] = outputs[name]["spectra"][0]["warnings"]
        assert warning.endswith("not applied: bundle_emb.ink.emb_params.")


def test_the_text_encoders_get_their_own_strength(server, ask):
    path = server.base / "models" / "loras" / "both.safetensors"
    tiny_loras.write(path, 3, tiny_loras.LAYERS | tiny_loras.TEXT_LAYER)
    graph = {"flux": flux(), "clip": node("probe_clip")}
    graph["stack"] = stack(("both", 1, {"clip": -0.5}), clip=["clip", 0])
    key = "clip_l.transformer.text_model.encoder.layers.0.self_attn.q_proj.weight"
    row = torch.tensor(ask("clip_row", graph, clip=["stack", 1], key=key)).double()
    wanted = 0.25 - 0.5 * tiny_loras.deltas(path)[min(tiny_loras.TEXT_LAYER)][0]
    torch.testing.assert_close(row, wanted, atol=1e-5, rtol=0)


def test_block_weights_and_trigger_words(server, ask):
    tensors, folder = tiny_loras.tensors(5), server.base / "models" / "loras"
    for name, words in {"fox": "red fox, ink", "ink": "ink", "blur": "blurry"}.items():
        save_file(tensors, folder / f"{name}.safetensors", {"modelspec.trigger_phrase": words})
    halved = {k: x * (0.5 if "single" in k and "_up" in k else 1) for k, x in tensors.items()}
    save_file(halved, folder / "halved.safetensors")
    rows = ("fox", 1, {"blocks": "single_blocks=0.5"}), ("ink", 0.2), ("blur", -0.2)
    graph = {"flux": flux(), "stack": stack(*rows), **loaders(("halved", 1))}
    assert ask("patch_distance", graph, model=["stack", 0], other=["model", 0]) < 1e-6
    shown = server.run(graph | {"text": node("PreviewAny", source=["stack", 3])})
    assert shown["outputs"]["text"]["text"] == ["red fox, ink"]


def test_a_model_gets_no_more_bytes_than_the_file_has(server, ask):
    path = server.base / "models" / "loras" / "half.safetensors"
    save_file({key: x.half() for key, x in tiny_loras.tensors(6).items()}, path)
    graph = {"flux": flux(), "load": node("Load", lora_name=path.name)}
    graph["apply"] = node("Apply", model=FLUX, lora=["load", 0])
    assert 0.9 < ask("patch_bytes", graph, model=["apply", 0]) / path.stat().st_size < 1


def test_a_model_that_is_only_partly_loaded_gets_its_loras(sample, same):
    # Dynamic VRAM takes back any loader's patch of a norm when it must free all that it has.
    rows = [("a", 1), ("lokr", 0.5), *[("norm", 0.8)] * (not torch.cuda.is_available())]
    got = sample(model=stack(*rows), trouble="low memory")
    assert got["partly loaded"] and same(got, sample(**loaders(*rows)))


def test_balance_holds_the_total_to_the_strongest_row(server, ask, changes):
    def norm(*rows):
        return torch.cat(
            [sum(w * changes[k][x] for k, w in rows).flatten() for x in changes["a"]]
        ).norm()

    rows = ("a", 1), ("a", 0.9), ("b", 0.5)
    factor = float(max(norm(row) for row in rows) / norm(*rows))
    graph = {"flux": flux(), "stack": stack(*rows, ("c", 3, {"exempt": True}), balance=True)}
    graph |= loaders(*((name, factor * x) for name, x in rows), ("c", 3))
    assert ask("patch_distance", graph, model=["stack", 0], other=["model", 0]) < 1e-5
    [panel] = server.run({"flux": flux(), "stack": stack(*rows)})["outputs"]["stack"]["spectra"]
    assert f"{1 / factor:.2f} times the strongest" in panel["title"] and panel["warnings"]
    energies = torch.stack([norm(row) ** 2 for row in rows])
    assert [x["share"] for x in panel["rows"]] == [f"{x:.1%}" for x in energies / energies.sum()]


def test_rows_are_edited_in_the_browser_and_last(ui, server):
    ui.build({"flux": flux(), "load": node("Load", lora_name="c.safetensors"), "stack": stack()})

    def editor():
        ui.focus("Stack")
        return ui.page.locator(".spectra-rows:visible").first

    def saved():
        return json.loads(ui.widgets("Stack")["rows"])

    rows = editor()
    for name in "ab":
        rows.get_by_label("Add LoRA").click()
        rows.get_by_label("File").last.click()
        expect(rows.locator("option[value='b.safetensors']")).to_be_attached()
        rows.get_by_label("File").last.fill(f"{name}.safetensors")
        rows.get_by_label("File").last.press("Enter")
    rows.get_by_label("Strength").first.fill("0,7")
    rows.get_by_label("Stronger").last.click()
    rows.get_by_label("Move up").last.click()
    rows.get_by_label("More settings").first.click()
    rows.get_by_label("end", exact=True).fill("0.5")
    ui.on("load", "(node) => void node.connect(0, app.graph.nodes.at(-1), 'lora_1')")
    expect(rows).to_contain_text("lora_1: c")
    rows.get_by_label("On", exact=True).last.uncheck()
    wanted = [
        {"file": "b.safetensors", "strength": 1.05, "end": 0.5},
        {"file": "a.safetensors", "strength": 0.7},
        {"socket": "lora_1", "on": False},
    ]
    assert saved() == wanted

    ui.reopen()
    ui.run()
    sent = server.finished(ui.last_run)["prompt"][2]
    assert [json.loads(x["inputs"]["rows"]) for x in sent.values() if "rows" in x["inputs"]] == [
        wanted
    ]
    expect(editor().locator(".spectra-status").nth(1)).to_contain_text("loads · ")
    editor().get_by_label("Remove").first.click()
    assert saved() == wanted[1:]
    copy = "(node) => node.clone().widgets.find((w) => w.name === 'rows').value"
    assert json.loads(ui.on("Stack", copy)) == wanted[1:]
    ui.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.undo()")
    wait_for(lambda: saved() == wanted, timeout=20)
    expect(editor().get_by_label("File")).to_have_count(2)
