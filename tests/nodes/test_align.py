import tiny_loras
from tiny_loras import distance


def test_align_changes_no_delta_and_shows_the_agreement(run, load, loras, deltas):
    out = run("Align", lora=load("a"), reference=load("b"))
    assert distance(deltas(out.aligned), tiny_loras.deltas(loras / "a.safetensors")) < 1e-5
    assert distance(deltas(out.reference), tiny_loras.deltas(loras / "b.safetensors")) < 1e-5
    before, after = out.panel["views"][0]["choices"][0]["values"]
    assert after == [block["agreement_after"] for block in out.report["blocks"]]
    assert all(old < new for old, new in zip(before, after, strict=True))
