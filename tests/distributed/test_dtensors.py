"""cdist of DTensors gives the one-process answer. Each `case` runs on every rank."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import torch_cdist_safe.distributed  # noqa: F401
from support import formula, oracle
from support.checks import described, points
from torch_cdist_safe import cdist, patch

WHOLE = Replicate()


@functools.cache
def mesh_of(device, shape=None):
    return init_device_mesh(device, shape or (dist.get_world_size(),))


def spread(x, *placements, mesh=None):
    """Cuts the local part out of x, which every rank holds."""
    mesh = mesh or mesh_of(x.device.type)
    return distribute_tensor(x, mesh, placements, src_data_rank=None).detach().requires_grad_()


def check_sharded(x1, x2, placements1, placements2, expected, p=2.0, mesh=None, **options):
    with described(f"{tuple(x1.shape)} by {placements1}, {tuple(x2.shape)} by {placements2}"):
        leaves = spread(x1, *placements1, mesh=mesh), spread(x2, *placements2, mesh=mesh)
        result = cdist(*leaves, p, **options)
        assert result.placements == expected
        oracle.assert_values(result.full_tensor(), x1, x2, p, **options)
        grad_output = torch.randn(result.shape, device=x1.device, dtype=x1.dtype)
        gradients = torch.autograd.grad(result, leaves, spread(grad_output, *expected, mesh=mesh))
        assert [gradient.placements for gradient in gradients] == [leaf.placements for leaf in leaves]
        oracle.assert_gradients([gradient.full_tensor() for gradient in gradients], x1, x2, grad_output, p, **options)


# The shape and placement of x1, those of x2, and the placement of the result. Two ranks split an odd size unevenly,
# and a size of 1 leaves the second with nothing.
SHARDINGS = {
    "rows": ((7, 5), Shard(0), (6, 5), WHOLE, Shard(0)),
    "columns": ((6, 5), WHOLE, (7, 5), Shard(0), Shard(1)),
    "batch": ((3, 4, 5), Shard(0), (3, 6, 5), Shard(0), Shard(0)),
    "batch-of-one-side": ((3, 4, 5), WHOLE, (3, 6, 5), Shard(0), Shard(0)),
    "batch-against-a-matrix": ((3, 4, 5), Shard(0), (6, 5), WHOLE, Shard(0)),
    "batch-against-a-broadcast-batch": ((2, 1, 4, 5), WHOLE, (3, 6, 5), Shard(0), Shard(1)),
    "broadcast-batch": ((1, 4, 5), Shard(0), (3, 7, 5), Shard(1), Shard(2)),
    "batch-against-rows": ((3, 4, 5), Shard(0), (3, 7, 5), Shard(1), Shard(0)),
    "rows-of-both": ((7, 5), Shard(0), (9, 5), Shard(0), Shard(0)),
    "features": ((7, 5), Shard(1), (6, 5), Shard(1), WHOLE),
    "nothing": ((7, 5), WHOLE, (6, 5), WHOLE, WHOLE),
    "empty-shard-of-rows": ((1, 5), Shard(0), (6, 5), WHOLE, Shard(0)),
    "empty-shard-of-columns": ((6, 5), WHOLE, (1, 5), Shard(0), Shard(1)),
    "empty-shard-of-the-batch": ((1, 4, 5), Shard(0), (6, 5), WHOLE, Shard(0)),
    "empty-shards-of-both": ((1, 5), Shard(0), (1, 5), Shard(0), Shard(0)),
    "no-rows": ((0, 5), Shard(0), (6, 5), WHOLE, Shard(0)),
}


def case_sharding(device, name):
    shape1, placement1, shape2, placement2, expected = SHARDINGS[name]
    x1, x2 = torch.randn(shape1, device=device), torch.randn(shape2, device=device)
    placements = (placement1,), (placement2,), (expected,)
    check_sharded(x1, x2, *placements)
    check_sharded(x1.double(), x2.double(), *placements, p=math.inf)
    check_sharded(x1.half(), x2.half(), *placements, squared=True)


@pytest.mark.parametrize("name", SHARDINGS)
def test_dtensors(ranks, name):
    ranks.run(case_sharding, name)


def case_mesh_of_two_dimensions(device):
    count = dist.get_world_size()
    x1, x2 = points(device, 7, 9, 5)
    for shape in ((count, 1), (1, count)):
        mesh = mesh_of(device, shape)
        check_sharded(x1, x2, (Shard(0), WHOLE), (WHOLE, Shard(0)), (Shard(0), Shard(1)), mesh=mesh)
        check_sharded(x1, x2, (Shard(0), Shard(0)), (WHOLE, Shard(0)), (Shard(0), Shard(0)), mesh=mesh)


def test_mesh_of_two_dimensions(ranks):
    ranks.run(case_mesh_of_two_dimensions)


def case_collectives(device):
    for name, sums in (("rows", 1), ("columns", 1), ("batch", 0)):
        shape1, placement1, shape2, placement2, _ = SHARDINGS[name]
        leaves = (
            spread(torch.randn(shape1, device=device), placement1),
            spread(torch.randn(shape2, device=device), placement2),
        )
        with CommDebugMode() as forward:
            result = cdist(*leaves)
        grad_output = torch.ones_like(result)
        with CommDebugMode() as backward:
            result.backward(grad_output)
        assert (forward.get_total_counts(), backward.get_total_counts()) == (0, sums), name


def test_only_the_gradient_of_a_replicated_input_travels(process_groups):
    process_groups["cpu"].run(case_collectives)


def case_in_a_model(device):
    """One tensor on both sides, a pending sum as the input, and a loss made by DTensor's own ops."""
    x = torch.randn(7, 5, device=device)
    leaf = spread(x, Shard(0))
    with patch():
        torch.cdist(leaf, leaf, 3).sum().backward()
    oracle.assert_gradients((leaf.grad.full_tensor(), None), x, x, x.new_full((7, 7), 2), 3)

    part = (x * (dist.get_rank() == 0)).requires_grad_()
    result = cdist(DTensor.from_local(part, mesh_of(device), [Partial()]), leaf).full_tensor()
    oracle.assert_values(result, x, x)
    result.sum().backward()
    oracle.assert_gradients((part.grad, None), x, x, torch.ones_like(result))

    with torch.autocast(device):
        assert cdist(spread(x.bfloat16(), WHOLE), leaf).dtype == torch.float32


def test_dtensors_in_a_model(ranks):
    ranks.run(case_in_a_model)


def case_second_derivatives(device):
    for name in ("rows", "columns", "rows-of-both"):
        shape1, placement1, shape2, placement2, expected = SHARDINGS[name]
        inputs, directions = (points(device, shape1[0], shape2[0], 5, torch.float64) for _ in range(2))
        grad_output = torch.randn_like(cdist(*inputs))
        sharded = [(spread(a, placement1), spread(b, placement2)) for a, b in (inputs, directions)]
        found = formula.second_order(cdist, sharded[0], spread(grad_output, expected), sharded[1])
        true = formula.second_order(formula.cdist, inputs, grad_output, directions)
        formula.assert_matches([x.full_tensor() for x in found], true, torch.float64)


def test_second_derivatives_of_dtensors(ranks):
    ranks.run(case_second_derivatives)


def case_bad_dtensors(device):
    x1, x2 = points(device, 4, 6, 5)
    with pytest.raises(RuntimeError, match="both be DTensors or neither, but are DTensor and Tensor"):
        cdist(spread(x1, Shard(0)), x2)
    with pytest.raises(RuntimeError, match="same mesh"):
        cdist(spread(x1, Shard(0)), spread(x2, WHOLE, WHOLE, mesh=mesh_of(device, (dist.get_world_size(), 1))))
    with pytest.raises(RuntimeError, match="have 5 and 4"):
        cdist(spread(x1, Shard(0)), spread(x2[:, :4], WHOLE))


def test_bad_dtensors_raise_on_every_rank(ranks):
    ranks.run(case_bad_dtensors)


def case_edits_in_place(device):
    for edits_the_input in (False, True):
        x1, x2 = points(device, 4, 6, 5)
        x1, x2 = spread(x1, Shard(0)).clone(), spread(x2, WHOLE)
        result = cdist(x1, x2)
        (x1 if edits_the_input else result).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_an_edit_before_backward_raises(ranks):
    ranks.run(case_edits_in_place)
