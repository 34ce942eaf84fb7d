"""Muon against a singular value decomposition."""

import copy

import pytest
import torch

from segtrain.training.muon import UPDATE_RMS, Muon, orthogonalised


@pytest.mark.parametrize("shape", [(1, 16, 72), (3, 16, 72), (3, 40, 8)])
def test_a_matrix_keeps_its_singular_vectors_and_gets_singular_values_near_one(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ orthogonalised(matrices / matrices.norm(dim=(1, 2), keepdim=True)) @ right.mT
    values = inner.diagonal(0, 1, 2)
    torch.testing.assert_close(inner, values.diag_embed(), atol=1e-4, rtol=0)
    assert 0.6 < values.min() <= values.max() < 1.3


def stepped(muon, weight, gradient, scale=1.0):
    weight.grad, muon.grad_scale = gradient.clone(), torch.tensor(scale)
    muon.found_inf = (~gradient.isfinite().all()).float()
    muon.step()


def test_a_step_moves_against_the_gradients_orthogonal_factor_whatever_its_size():
    gradient = torch.randn(8, 6, 3, 3, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    for size in (1e-4, 1e3):
        weight = torch.nn.Parameter(torch.zeros_like(gradient))
        stepped(Muon([{"params": [weight]}], 0.1, 0, torch.float32), weight, size * gradient)
        assert torch.cosine_similarity(weight.flatten(), -(left @ right).flatten(), 0) > 0.97
        assert weight.square().mean().sqrt().item() == pytest.approx(0.1 * UPDATE_RMS, rel=0.3)


def test_a_bad_step_changes_neither_the_weights_nor_the_momentum():
    weight = torch.nn.Parameter(torch.ones(8, 6, 3, 3))
    muon = Muon([{"params": [weight]}], 0.1, 0.1, torch.float32)
    stepped(muon, weight, torch.randn_like(weight))
    before = copy.deepcopy((weight, muon.state[weight]))
    for value in (torch.nan, torch.inf, -torch.inf, torch.nan):
        stepped(muon, weight, torch.randn_like(weight).index_fill(0, torch.tensor(0), value), scale=abs(value))
    torch.testing.assert_close((weight, muon.state[weight]), before, rtol=0, atol=0)
