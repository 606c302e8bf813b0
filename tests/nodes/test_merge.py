import pytest
from tiny_loras import distance, weighted_sum

from lora_spectra import LoraError


def test_merge_takes_sockets_in_their_numeric_order(run, load, loras, deltas):
    sockets = {"lora_10": load("c"), "lora_1": load("a"), "lora_3": load("b")}
    out = run("Merge", weights="0.5, -1 2", **sockets)
    files = [loras / f"{name}.safetensors" for name in "abc"]
    assert distance(deltas(out.lora), weighted_sum(*zip(files, [0.5, -1, 2], strict=True))) < 1e-5


@pytest.mark.parametrize("method", ["sum", "procrustes", "tsv", "ties"])
def test_merge_passes_on_its_method_and_limit(run, load, deltas, method):
    from lora_spectra import merge

    a, b = load("a"), load("b")
    out = run("Merge", lora_1=a, lora_2=b, method=method, density=0.5, limit="rank", value=2.0)
    wanted, _ = merge([a, b], method=method, density=0.5, rank=2)
    assert distance(deltas(out.lora), deltas(wanted)) < 1e-6
    assert [view["tab"] for view in out.panel["views"]] == ["Spectra", "Error"] + ["Share"] * (
        method == "sum"
    )


@pytest.mark.parametrize("weights", ["1", "1, 2, 3", "0,7 0,3", "one two", "nan 1"])
def test_merge_refuses_weights_that_it_cannot_read(run, load, weights):
    with pytest.raises(LoraError, match="weight"):
        run("Merge", lora_1=load("a"), lora_2=load("b"), weights=weights)


@pytest.mark.parametrize("weights", ["0,7", "-0,25", "1,5", "1,25"])
def test_a_decimal_comma_is_not_read_as_two_weights(run, load, weights):
    with pytest.raises(LoraError, match="two ways"):
        run("Merge", lora_1=load("a"), lora_2=load("b"), weights=weights)


@pytest.mark.parametrize(
    ("weights", "wanted"),
    [
        ("1,1", [1, 1]),
        ("0.5,3", [0.5, 3]),
        ("0, 7", [0, 7]),
        ("lora_3 = -2, lora_2=5,lora_1=0.5", [0.5, -2]),
        ("lora_3=2", [1, 2]),
    ],
)
def test_weights_by_order_or_by_socket(run, load, weights, wanted):
    out = run("Merge", lora_1=load("a"), lora_3=load("b"), weights=weights)
    assert out.report["weights"] == wanted


def test_merge_with_nothing_connected_says_so(run):
    with pytest.raises(LoraError, match="LoRA"):
        run("Merge")


@pytest.mark.parametrize(
    ("method", "limit", "ending"),
    [
        ("sum", "none", "MB, exact"),
        ("procrustes", "none", " MB"),
        ("sum", "rank", "from the limit"),
    ],
)
def test_merge_calls_only_a_whole_sum_exact(run, load, method, limit, ending):
    inputs = {"lora_1": load("a"), "lora_2": load("b"), "weights": "0.7 0.3", "value": 2.0}
    panel = run("Merge", method=method, limit=limit, **inputs).panel
    assert panel["title"].endswith(ending)
    assert "(0.7, 0.3)" in panel["views"][0]["answer"]
