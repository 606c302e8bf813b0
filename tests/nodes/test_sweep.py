import pytest
import tiny_loras


@pytest.fixture
def both(loras, load):
    tiny_loras.write(loras / "both.safetensors", 5, tiny_loras.LAYERS | tiny_loras.TEXT_LAYER)
    return load("both")


def test_each_block_is_left_out_and_stands_alone(run, both):
    off, alone = (run("Sweep", lora=both, vary=f"each block {x}") for x in ("off", "alone"))
    blocks = ["double_blocks.0", "single_blocks.0", "text_encoders"]
    assert off.labels == [f"without {block}" for block in blocks]
    for block, without, only in zip(blocks, off.loras, alone.loras, strict=True):
        assert only.layers.keys() == {name for name in both.layers if name.startswith(block)}
        assert without.layers.keys() == both.layers.keys() - only.layers.keys()


def test_a_block_that_is_named_as_a_text_encoders_layers_leaves_those(run, loras, load):
    layers = {"diffusion_model.layers.0.proj": (8, 8)} | tiny_loras.TEXT_LAYER
    tiny_loras.write(loras / "alike.safetensors", 0, layers)
    variants = run("Sweep", lora=load("alike"), vary="each block off").loras
    assert [len(variant.layers) for variant in variants] == [1, 1]


def test_a_range_of_ranks_is_labelled_with_true_errors(run, load, deltas):
    out = run("Sweep", lora=load("a"), vary="rank", first=1, last=3, steps=5)
    for rank, variant, label in zip((1, 2, 3), out.loras, out.labels, strict=True):
        error = tiny_loras.distance(deltas(variant), deltas(load("a")))
        assert label == f"rank {rank}, {error:.1%} error"
