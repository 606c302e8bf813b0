import tiny_loras


def tab(panel, name):
    return next(view for view in panel["views"] if view["tab"] == name)


def test_compare_shows_advice_and_the_components_that_two_share(run, load):
    a = load("a")
    strongest = run("Resize", lora=a, value=1.0).lora
    out = run("Compare", lora_1=a, lora_2=load("b"), lora_3=strongest)
    first, related, last = (pair["advice"] for pair in tab(out.panel, "Matrix")["pairs"])
    assert related == out.report["advice"][0]
    assert ["are unrelated" in advice for advice in (first, last)] == [True, True]
    assert [row[-1] for row in tab(out.panel, "Pairs")["rows"]].count("unrelated") == 2
    assert sorted(tab(out.panel, "Shared")["rows"]) == [
        [name, "1 and 3", "1 and 1", "100.0%"] for name in sorted(tiny_loras.SHAPES)
    ]


def test_compare_and_merge_show_shares_and_warn_of_a_sum_that_is_far_stronger(run, load):
    a = load("a")
    for kind in ("Compare", "Merge"):
        panel = run(kind, lora_1=a, lora_2=a, lora_3=a).panel
        assert "33.3% of the change; together they are 3.00 times" in tab(panel, "Share")["answer"]
        assert "3.0 times as strong" in panel["warnings"][0]
    panel = run("Merge", lora_1=a, lora_2=a, weights="1, -0.5").panel
    assert "80.0% of the change; together they are 0.50 times" in tab(panel, "Share")["answer"]
    assert not panel["warnings"]


def test_the_strongest_shared_components_come_first_whatever_their_pair(run, load):
    weak, strong = load("a"), run("BlockWeights", lora=load("b"), strength_model=1000).lora
    out = run("Compare", lora_1=weak, lora_2=weak, lora_3=strong, lora_4=strong)
    rows = tab(out.panel, "Shared")["rows"]
    assert (rows[0][1], rows[-1][1]) == ("3 and 4", "1 and 2")
