import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes, sqrtm
from scipy.spatial.transform import Rotation
from torch.autograd import gradcheck
from torch.testing import assert_close

from lora_spectra.kernels import batched_procrustes, kabsch


def orthogonal(randn, n):
    return torch.linalg.qr(randn(n, n, dtype=torch.float64)).Q.float()


def centred(x):
    x = x.cpu().double().numpy()
    return x - x.mean(0)


@pytest.mark.parametrize("whiten", [False, True])
def test_full_rotation_matches_scipy(path, randn, whiten):
    source, target = randn(2, 50, 6) @ randn(6, 6) + 3, randn(2, 50, 6) * 2 - 1
    aligned, info = batched_procrustes(source, target, whiten=whiten)
    assert (info["method"], info["N"]) == ("full", 6)
    cosines = []
    for i in range(2):
        x, y = centred(source[i]), centred(target[i])
        x_root, y_root = (sqrtm(z.T @ z) if whiten else np.eye(6) for z in (x, y))
        x_white = x @ np.linalg.inv(x_root)
        rotation = orthogonal_procrustes(x_white, y @ np.linalg.inv(y_root))[0]
        moved = x_white @ rotation @ y_root
        np.testing.assert_allclose(info["rotation"][i].cpu(), rotation, atol=2e-4)
        np.testing.assert_allclose((aligned[i] - target[i].mean(0)).cpu(), moved, atol=2e-3)
        cosines.append((moved * y).sum() / np.linalg.norm(moved) / np.linalg.norm(y))
    assert info["cos_after"] == pytest.approx(np.mean(cosines), abs=1e-4)
    assert torch.equal(aligned, batched_procrustes(source, target, whiten=whiten)[0])


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(("samples", "scale"), [(40, 1), (40, 1e20), (40, 1e-20), (4, 1)])
@pytest.mark.interpreted
def test_a_rotated_copy_is_recovered(path, randn, whiten, samples, scale):
    source = randn(samples, 6) * torch.linspace(1, 0.1, 6).to(randn(1))
    target = source @ orthogonal(randn, 6) + 2
    aligned, info = batched_procrustes(source * scale, target * scale, whiten=whiten)
    assert_close(aligned / scale, target, atol=3e-5, rtol=0)
    assert info["cos_after"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.interpreted
def test_the_subspace_is_found_and_the_rest_left_alone(path, randn, whiten):
    source, basis = randn(100, 34), orthogonal(randn, 34)[:, :4]
    target = source + source @ basis @ (orthogonal(randn, 4) - torch.eye(4).to(source)) @ basis.T
    aligned, info = batched_procrustes(source, target, rank=4, whiten=whiten)
    assert (info["method"], info["rank"], info["rotation_k"].shape) == ("subspace", 4, (4, 4))
    assert_close(aligned, target, atol=5e-5, rtol=0)
    if not whiten and path == "torch":
        aligned, info = batched_procrustes(source, randn(100, 34), rank=4, whiten=False)
        change = (aligned - aligned.mean(0)) - (source - source.mean(0))
        assert_close(change @ info["projection"] @ info["projection"].T, change, atol=1e-5, rtol=0)


def clouds(randn):
    points = randn(12, 3)
    turn = torch.tensor(Rotation.random(random_state=1).as_matrix()).to(points)
    flat, line = (points * torch.tensor(axes).to(points) @ turn for axes in ([1, 1, 0], [1, 0, 0]))
    return {
        "noisy": (points, points @ turn.T + 0.1 * randn(12, 3) + 5),
        "mirrored": (points, points * torch.tensor([1, 1, -1]).to(points)),
        "planar": (flat, flat @ turn.T + 1),
        "collinear": (line, line @ turn.T),
        "one point": (points * 0 + 1, points * 0 + 2),
    }


@pytest.mark.filterwarnings("ignore:Optimal rotation")
@pytest.mark.parametrize("weighted", [False, True])
def test_kabsch_matches_scipy(path, randn, weighted):
    cases = clouds(randn)
    sources, targets = (torch.stack(side) for side in zip(*cases.values(), strict=True))
    weights = randn(12).abs() if weighted else None
    w = weights.cpu().double().numpy() if weighted else np.ones(12)
    results = (
        x.cpu().double().numpy() for x in (sources, targets, *kabsch(sources, targets, weights))
    )
    for name, x, y, r, t in zip(cases, *results, strict=True):
        x_mean, y_mean = np.average(x, 0, w), np.average(y, 0, w)
        best = Rotation.align_vectors(y - y_mean, x - x_mean, w)[0].as_matrix()
        np.testing.assert_allclose(x @ r.T + t, (x - x_mean) @ best.T + y_mean, atol=2e-5)
        np.testing.assert_allclose(r @ r.T, np.eye(3), atol=1e-5)
        assert np.linalg.det(r) == pytest.approx(1, abs=1e-5)
        if name in ("noisy", "mirrored", "planar"):  # the others leave the rotation open
            np.testing.assert_allclose(r, best, atol=2e-5)


def test_kabsch_in_other_dimensions_and_batch_axes(path, randn):
    for n in (2, 5):
        source, turn = randn(2, 1, 9, n), orthogonal(randn, n)
        turn[0] *= turn.det().sign()
        rotation, shift = kabsch(source, source @ turn.T + 1)
        assert_close(rotation, turn.expand(2, 1, n, n), atol=1e-5, rtol=0)
        assert_close(shift, torch.ones_like(source[:, :, 0]), atol=1e-5, rtol=0)
    assert kabsch(randn(0, 9, 3), randn(0, 9, 3))[0].shape == (0, 3, 3)


def test_gradcheck(randn):
    x, y, w = (randn(*shape, dtype=torch.float64) for shape in ((2, 9, 3), (2, 9, 3), (2, 9)))
    x, y, w = x.requires_grad_(), y.requires_grad_(), w.abs().requires_grad_()
    assert gradcheck(kabsch, (x, y, w))
    for whiten in (False, True):
        assert gradcheck(lambda a, b, on=whiten: batched_procrustes(a, b, whiten=on)[0], (x, y))
    wide = [randn(80, 33, dtype=torch.float64).requires_grad_() for _ in range(2)]
    assert gradcheck(lambda a, b: batched_procrustes(a, b, rank=3)[0], wide, fast_mode=True)


def test_gradcheck_at_repeated_singular_values(device):
    octahedron = torch.cat([torch.eye(3), -torch.eye(3)]).to(device, torch.float64)
    x, y = octahedron.clone().requires_grad_(), octahedron.roll(1, 1).requires_grad_()
    assert gradcheck(kabsch, (x, y))
    assert gradcheck(lambda a, b: batched_procrustes(a, b)[0], (x, y))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.interpreted
def test_dtypes_and_gradients_on_each_path(path, randn, dtype):
    x, y = randn(9, 3, dtype=dtype).requires_grad_(), randn(9, 3, dtype=dtype)
    exact = x.detach().double().requires_grad_()
    for job in (kabsch, batched_procrustes):
        got, expected = job(x, y)[0], job(exact, y.double())[0]
        gradients = torch.autograd.grad(got[0].sum() + expected[0].sum(), (x, exact))
        limit = max(2e-5, 4 * torch.finfo(dtype).eps)
        assert_close(got, expected.to(dtype), atol=limit, rtol=limit)
        assert_close(gradients[0], gradients[1].to(dtype), atol=limit, rtol=limit)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_keeps_to_its_own_problem(path, randn):
    x, y = randn(2, 9, 3), randn(2, 9, 3)
    for job in (kabsch, batched_procrustes):
        spoilt = job(torch.stack([x[0] * torch.nan, x[1]]), y)[0]
        assert spoilt[0].isnan().all()
        assert_close(spoilt[1], job(x, y)[0][1])


def test_wrong_calls():
    x = torch.ones(4, 3)
    for call, words in [
        (lambda: kabsch(x, x[:3]), "same shape"),
        (lambda: kabsch(x, x.double()), "same dtype"),
        (lambda: kabsch(x, x, torch.ones(3)), r"shape \(4,\)"),
        (lambda: kabsch(x[:0], x[:0]), "at least one point"),
        (lambda: batched_procrustes(x[0], x[0]), "points, N"),
        (lambda: batched_procrustes(x, x, rank=0), "at least 1"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
