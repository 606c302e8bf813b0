import json
from dataclasses import replace

import dense_merges
import numpy as np
import planted
import pytest
import torch
from planted import deltas, name, of, on
from scipy.linalg import subspace_angles

from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.operations.compare import compare
from lora_spectra.lora.operations.merge.merging import merge

WIDE = ((320, 256),)


def cosine(a, b):
    inner = sum((x * b[key]).sum() for key, x in a.items() if key in b)
    return float(
        inner / np.prod([sum(x.square().sum() for x in d.values()) ** 0.5 for d in (a, b)])
    )


def test_figures_match_dense_algebra(device):
    a, other = planted.lora(1), planted.lora(2, (4, 2, 7))
    b, _ = merge([a, other], [0.4, 1], rank=5)
    loras = [a, other, b]
    report, matrices = compare([on(device, x) for x in loras]), [deltas(x) for x in loras]
    json.dumps(report, allow_nan=False)
    for i, j in np.ndindex(3, 3):
        x, y = matrices[i], matrices[j]
        assert report["cosine"][i][j] == pytest.approx(cosine(x, y), abs=1e-5)
        block = [{key: d[key] for key in (name(0), name(1))} for d in (x, y)]
        assert report["blocks"][0]["cosine"][i][j] == pytest.approx(cosine(*block), abs=1e-5)
        for field, side in (("output_overlap", 0), ("input_overlap", 2)):
            bases = [[planted.svd(d[key])[side] for d in (x, y)] for key in x.keys() & y.keys()]
            want = np.mean([np.mean(np.cos(subspace_angles(*pair)) ** 2) for pair in bases])
            assert report[field][i][j] == pytest.approx(want, abs=1e-5)
    want = dense_merges.agreement(matrices[0][name(3)], matrices[2][name(3)])
    alone = [replace(x, layers={name(3): x.layers[name(3)]}) for x in (a, b)]
    assert compare([on(device, x) for x in alone])["agreement"][0][1] == pytest.approx(
        want, abs=1e-5
    )


def test_advice_for_each_relation(device):
    a, b = (on(device, planted.lora(seed, shapes=WIDE)) for seed in (1, 2))
    for other, relation, word in [
        (planted.refactored(a), "near copies", "keep one"),
        (merge([a, b], [0.4, 1])[0], "one concept", "procrustes"),
        (merge([a], [-1])[0], "opposed", "cancel"),
        (b, "unrelated", "tsv"),
    ]:
        report = compare([a, other])
        assert report["pairs"][0]["relation"] == relation
        assert word in report["advice"][0]
    lines = compare([a, a, b])["advice"]
    assert [line.split(":")[0][-15:] for line in lines] == [" (cosine 1.000)", "s are unrelated"]


def test_planted_components_are_found_whatever_their_order_and_sign(device):
    u, v = planted.orthonormal(0, 320, 16), planted.orthonormal(1, 256, 16)
    s, mine, theirs = 0.7 ** torch.arange(8), list(range(8)), [8, 5, 9, 10, 0, 11, 2, 12]
    signs = torch.tensor([1, 1, 1, 1, -1, 1, 1, 1])
    a = LowRank((u[:, mine] * s).float(), v[:, mine].T.float())
    b = LowRank((-u[:, theirs] * s * signs).float(), -v[:, theirs].T.float())
    loras = [planted.refactored(of(planted.layer(i, WIDE[0]), x), i) for i, x in enumerate((a, b))]
    pair = compare([on(device, x) for x in loras])["pairs"][0]
    found = [(x["layer"], *x["components"], round(x["similarity"], 3)) for x in pair["shared"]]
    assert found == [(name(1), 0, 4, -1), (name(1), 5, 1, 1), (name(1), 2, 6, 1)]
    assert pair["shared_count"] == 3


@pytest.mark.parametrize("shapes", [WIDE, ((24, 16),)])
def test_unrelated_loras_share_no_component(device, shapes):
    loras = [on(device, planted.lora(seed, (16,) * 12, shapes)) for seed in (1, 2, 3)]
    assert [pair["shared"] for pair in compare(loras)["pairs"]] == [[], [], []]


def test_a_lora_of_zeros_is_like_nothing(device):
    lora = on(device, planted.lora(1))
    report = compare([lora, planted.changed(lora, lambda x: replace(x, scale=0.0))])
    json.dumps(report, allow_nan=False)
    assert report["cosine"] == [[pytest.approx(1), 0], [0, 0]]
