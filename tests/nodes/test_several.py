import pytest
import tiny_loras
from tiny_loras import distance, weighted_sum

from lora_spectra import NODE_CLASS_MAPPINGS, LoraError


def test_a_stack_joins_the_sockets_as_other_packs_write_it(run, load, loras, deltas):
    stack = [
        ("None", 1.0, 1.0),
        None,
        ["b.safetensors", 0.5, 1],
        ("a.safetensors", 0, 0),
        {"lora_name": "c.safetensors", "strength_model": -2, "strength_clip": -2},
    ]
    out = run("Merge", lora_1=load("a"), weights="3", lora_stack=stack)
    files = [loras / f"{name}.safetensors" for name in "abc"]
    assert distance(deltas(out.lora), weighted_sum(*zip(files, [3, 0.5, -2], strict=True))) < 1e-5


@pytest.mark.parametrize(("model", "clip"), [(0.5, 2.0), (0.0, 2.0), (0.5, 0.0)])
def test_a_stack_alone_keeps_its_two_strengths(run, loras, deltas, model, clip):
    name = tiny_loras.write(loras / "d.safetensors", 4, tiny_loras.LAYERS | tiny_loras.TEXT_LAYER)
    wanted = {
        stem: delta * (clip if stem in tiny_loras.TEXT_LAYER else model)
        for stem, delta in tiny_loras.deltas(loras / name).items()
    }
    assert distance(deltas(run("Merge", lora_stack=[(name, model, clip)]).lora), wanted) < 1e-5


@pytest.mark.parametrize("entry", ["a.safetensors", ("a.safetensors", 1), {"path": "a"}])
def test_an_unknown_kind_of_stack_is_named(run, entry):
    with pytest.raises(LoraError, match="each entry of lora_stack"):
        run("Merge", lora_stack=[entry])


def test_an_added_socket_checks_its_type(run, load):
    with pytest.raises(LoraError, match="lora_3 must come from"):
        run("Merge", lora_1=load("a"), lora_3={"weights": 1})


def test_a_stacked_file_that_changes_runs_the_node_again(run, loras):
    changed = NODE_CLASS_MAPPINGS["LoraSpectraMerge"].IS_CHANGED
    first = changed(lora_stack=None)
    run("Merge", lora_stack=[("a.safetensors", 1, 1)])
    assert changed(lora_stack=None) == first
    tiny_loras.write(loras / "a.safetensors", 9)
    assert first != changed(lora_stack=None) == changed(lora_stack=None)
