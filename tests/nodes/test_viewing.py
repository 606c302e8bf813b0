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


def test_analyse_names_a_planted_channel(run):
    tensors = tiny_loras.tensors(0)
    tensors["diffusion_model.single_blocks.0.linear2.lora_down.weight"][:, 77] *= 50
    panel = run("Analyse", lora=run("FromLoraModel", lora_model=tensors).lora).panel
    assert tab(panel, "Channels")["rows"][0][:3] == ["single_blocks.0.linear2", "input", "77"]


def test_a_lora_that_does_nothing_can_be_shown_by_every_node(run, load):
    zeros = {key: x * ("_up" not in key) for key, x in tiny_loras.tensors(0).items()}
    lora = run("FromLoraModel", lora_model=zeros).lora
    assert "No layer changes anything" in run("Analyse", lora=lora).panel["title"]
    assert "0.0% error" in run("Resize", lora=lora).panel["title"]
    assert run("Align", lora=lora, reference=load("a")).panel["views"]
    assert run("Merge", lora_1=lora, lora_2=lora).panel["views"]
    assert run("Compare", lora_1=lora, lora_2=load("a")).panel["views"]


def test_compare_shows_advice_and_the_components_that_two_share(run, load):
    a = load("a")
    strongest = run("Resize", lora=a, value=1.0).lora
    out = run("Compare", lora_1=a, lora_2=load("b"), lora_3=strongest)
    assert tab(out.panel, "Likeness")["answer"] == " ".join(out.report["advice"])
    assert [row[-1] for row in tab(out.panel, "Pairs")["rows"]].count("unrelated") == 2
    assert sorted(tab(out.panel, "Shared")["rows"]) == [
        [name, "1 and 3", "1 and 1", "100.0%"] for name in sorted(tiny_loras.SHAPES)
    ]


def test_the_strongest_shared_components_come_first_whatever_their_pair(run, load):
    weak, strong = load("a"), run("BlockWeights", lora=load("b"), strength_model=1000).lora
    out = run("Compare", lora_1=weak, lora_2=weak, lora_3=strong, lora_4=strong)
    rows = tab(out.panel, "Shared")["rows"]
    assert (rows[0][1], rows[-1][1]) == ("3 and 4", "1 and 2")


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
