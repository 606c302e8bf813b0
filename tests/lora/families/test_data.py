"""A family is one data file, and nothing about it is in the code."""

import json
import re

import pytest
from needs import ROOT

from lora_spectra.lora.families.encoders import architectures
from lora_spectra.lora.families.family import UNKNOWN, Family, families, pattern
from lora_spectra.lora.families.rules import DATA, expand, pairs

PARTS = {"mlp": ["{0,2} = linear_{1,2}", "gate ="]}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("a.{8-10}", {"a.8": "a.8", "a.9": "a.9", "a.10": "a.10"}),
        ("{x,y}.{0-1} = {}_{p,q}", {"x.0": "x_p", "x.1": "x_q", "y.0": "y_p", "y.1": "y_q"}),
        ("a.{4,5} = {0,0}.{0,1}", {"a.4": "0.0", "a.5": "0.1"}),
        ("a = b @mlp", {"a.0": "b.linear_1", "a.2": "b.linear_2", "a.gate": ""}),
        ("@mlp", {"0": "linear_1", "2": "linear_2", "gate": ""}),
    ],
)
def test_rules(rule, expected):
    assert dict(pairs([rule], PARTS)) == expected


@pytest.mark.parametrize("family", families().values(), ids=families())
def test_one_block_of_each_stack_shows_all_of_a_familys_patterns(family):
    assert family.patterns == set(map(pattern, family.names))
    assert all(re.split("[^a-zA-Z]", path)[0] in family.text for path in family.patterns)


def test_a_slice_knows_its_weight_and_its_rows():
    flux, linear = families()["Flux"], "single_blocks.0.linear1"
    k = flux.slice(f"{linear}:k")
    assert (k.weight, k.part, k.rows(8), flux.slice(linear).height(8)) == (
        linear,
        "k",
        [(8, 16)],
        56,
    )
    assert [*flux.split(linear, (56, 8))] == [f"{linear}:{x}" for x in ("q", "k", "v", "mlp")]
    assert flux.split(linear, (48, 8)) == flux.split(k.name, (8, 8)) == {}
    # In a model that we do not know, a colon is only a character of the name.
    assert UNKNOWN.slice(k.name).weight == k.name


def test_the_docs_or_the_family_class_explain_every_field():
    fields = {field for path in DATA.rglob("*.json") for field in json.loads(path.read_bytes())}
    docs = (ROOT / "docs" / "contributing.md").read_text("utf-8")
    assert {field for field in fields if f"`{field}`" not in docs} <= {*Family.__annotations__}


def test_the_library_names_no_family_and_none_of_their_layers():
    words = {re.match(r"\w+", name)[0] for name in families()} - {
        "Z",
        "Stable",
        "Depth",
        "RT",
        "SVD",
    }
    words |= {name for x in architectures() for name in x.names}
    words |= {x for family in families().values() for x in family.encoders}
    words |= {*expand(["{double,single,input,joint,transformer}_blocks", "middle_block", "img_in"])}
    words.discard("")
    named = re.compile(rf"\b({'|'.join(words)})\b(?!\.cpp)")
    found = {
        f"{path.relative_to(ROOT)}: {word}"
        for path in (ROOT / "lora").rglob("*.py")
        for word in named.findall(path.read_text("utf-8"))
    }
    assert found == set()
