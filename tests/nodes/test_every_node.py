import tiny_loras
import torch


def test_no_node_changes_its_input(run, load):
    a, b = load("a"), load("b")
    before = {key: x.clone() for key, x in run("ToLoraModel", lora=a).lora_model.items()}
    run("Resize", lora=a, value=2.0, dtype="bf16")
    run("Align", lora=a, reference=b)
    run("Merge", lora_1=a, lora_2=b, weights="2, 3")
    run("BlockWeights", lora=a, strength_model=0.5)
    run("Save", lora=a, dtype="fp16")
    torch.testing.assert_close(run("ToLoraModel", lora=a).lora_model, before, rtol=0, atol=0)


def test_a_lora_that_does_nothing_can_be_shown_by_every_node(run, load):
    zeros = {key: x * ("_up" not in key) for key, x in tiny_loras.tensors(0).items()}
    lora = run("FromLoraModel", lora_model=zeros).lora
    assert "No layer changes anything" in run("Analyse", lora=lora).panel["title"]
    assert "0.0% error" in run("Resize", lora=lora).panel["title"]
    assert run("Align", lora=lora, reference=load("a")).panel["views"]
    assert run("Merge", lora_1=lora, lora_2=lora).panel["views"]
    assert run("Compare", lora_1=lora, lora_2=load("a")).panel["views"]
