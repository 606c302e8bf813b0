import pytest
import tiny_loras
from tiny_loras import distance

from lora_spectra import LoraError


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
