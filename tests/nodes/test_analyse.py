import tiny_loras
import torch


def tab(panel, name):
    return next(view for view in panel["views"] if view["tab"] == name)


def test_analyse_reports_the_singular_values_of_the_dense_change(run, load, loras):
    dense = tiny_loras.deltas(loras / "a.safetensors")
    out = run("Analyse", lora=load("a"))
    for layer in out.report["layers"]:
        wanted = torch.linalg.svdvals(dense[f"diffusion_model.{layer['name']}"])[:8]
        got = torch.tensor(layer["singular_values"], dtype=torch.float64)
        torch.testing.assert_close(got, wanted, rtol=0, atol=3e-5 * float(wanted[0]))
    assert [view["tab"] for view in out.panel["views"]] == ["Spectrum", "Map", "Size", "Channels"]


def test_analyse_says_that_a_lora_would_not_load(run):
    tensors = {k.removeprefix("diffusion_model."): x for k, x in tiny_loras.tensors(0).items()}
    panel = run("Analyse", lora=run("FromLoraModel", lora_model=tensors).lora).panel
    assert any("does not load" in warning for warning in panel["warnings"])


def test_analyse_names_a_planted_channel(run):
    tensors = tiny_loras.tensors(0)
    tensors["diffusion_model.single_blocks.0.linear2.lora_down.weight"][:, 77] *= 50
    panel = run("Analyse", lora=run("FromLoraModel", lora_model=tensors).lora).panel
    assert tab(panel, "Channels")["rows"][0][:3] == ["single_blocks.0.linear2", "input", "77"]


def test_the_map_names_a_block_only_if_it_stands_out(run):
    layers = {f"diffusion_model.blocks.{i}.proj": (64, 64) for i in range(6)}
    even = run("FromLoraModel", lora_model=tiny_loras.tensors(0, layers)).lora
    uneven = run("BlockWeights", lora=even, blocks="blocks.4=5").lora
    answers = [tab(run("Analyse", lora=x).panel, "Map")["answer"] for x in (even, uneven)]
    assert answers[0].startswith("It is spread over 6 blocks")
    assert answers[1].startswith("It acts most in blocks.4")


def test_a_lora_of_biases_is_not_said_to_do_nothing(run):
    lora = run("FromLoraModel", lora_model={"diffusion_model.img_in.diff_b": torch.ones(8)}).lora
    assert run("Analyse", lora=lora).panel["title"].endswith("have no spectrum.")
