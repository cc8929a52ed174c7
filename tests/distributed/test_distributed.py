"""The sharded search and data-parallel training give the one-process answer. Each `case` runs on every rank."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from support import formula
from support.allocations import recorded_allocations
from support.checks import FULL_TYPES, HALF_TYPES, NORMS, described, points, tiny_limits
from support.devices import cpu_without_kernels, native_ops_called
from support.neighbours import assert_edge_gradients, assert_neighbours
from support.retrieval import assert_best
from torch_cdist_safe import cdist, distributed, knn, limits, nearest_both


def own_rows(count, cut):
    """The first rank has the rows before the cut, and the last one all that are left."""
    rank = dist.get_rank()
    return slice(cut if rank else 0, count if rank == dist.get_world_size() - 1 else cut)


def check_search(x1, x2, cut, k, p=2.0, **options):
    with described(f"x1 {tuple(x1.shape)}, x2 {tuple(x2.shape)} cut at {cut}, {x1.dtype}, k={k}, p={p}"):
        rows = own_rows(x2.shape[-2], cut)
        leaves = x1.detach().requires_grad_(), x2.detach().requires_grad_()
        found = distributed.knn(leaves[0], leaves[1][..., rows, :], k, p, **options)
        assert_neighbours(found, x1, x2, k, p, **options)
        assert torch.equal(found.indices, knn(x1, x2, k, p, **options).indices)
        if found.distances[found.indices >= 0].isfinite().all():
            grad_output = torch.randn_like(found.distances).masked_fill(found.indices < 0, math.nan)
            grad1, grad2 = torch.autograd.grad(found.distances, leaves, grad_output)
            dist.all_reduce(grad2)
            assert_edge_gradients((grad1, grad2), x1, x2, (grad_output, found.indices), None, p, **options)
        return found


def case_uneven_and_empty_shards(device):
    x1, x2 = points(device, 9, 23, 5)
    for cut in (0, 2, 11, 23):
        for k in (0, 1, 4, 30):
            check_search(x1, x2, cut, k)
    check_search(x1, x2[:0], 0, 3)
    check_search(x1[:0], x2, 7, 3)
    check_search(x1[:, :0], x2[:, :0], 2, 3)
    check_search(*points(device, 3, 400, 5), 170, 200)


def case_every_metric_and_type(device):
    for dtype in (*FULL_TYPES, *HALF_TYPES):
        x1, x2 = points(device, 9, 23, 5, dtype)
        for p in NORMS:
            check_search(x1, x2, 8, 4, p)
        check_search(x1, x2, 8, 4, squared=True)
    with torch.autocast(device):
        assert distributed.knn(x1, x2.float()).distances.dtype == torch.float32


def case_named_metrics(device):
    x1, x2 = (x.requires_grad_() for x in points(device, 9, 230, 5, torch.float64))
    for metric, k in (("cosine", 4), ("correlation", 240), ("inner_product", 4), ("inner_product", 240)):
        found = distributed.knn(x1, x2[own_rows(230, 70)], k, metric=metric)
        assert_best(found, x1, x2, k, metric)
        weights = torch.rand_like(found.distances)
        gradients = torch.autograd.grad(found.distances, (x1, x2), weights)
        dist.all_reduce(gradients[1])
        expected = torch.autograd.grad(knn(x1, x2, k, metric=metric).distances, (x1, x2), weights)
        torch.testing.assert_close(gradients, expected)


def case_half_shards_are_not_copied(device):
    x1, x2 = (x.requires_grad_() for x in points(device, 3, 12000, 96, torch.bfloat16))
    shard = x2[own_rows(12000, 6000)]
    for metric in ("euclidean", "cosine", "correlation", "inner_product"):
        with tiny_limits(), recorded_allocations() as made, torch.profiler.profile(record_shapes=True) as profile:
            found = distributed.knn(x1, shard, 4, metric=metric)
        assert max(math.prod(sizes) * kind.itemsize for sizes, kind in made) < shard.nbytes
        readers = {event.name for event in profile.events() if list(shard.shape) in event.input_shapes}
        assert "torch_cdist_safe::_knn" in readers and "aten::copy_" not in readers
        if metric == "euclidean":
            assert_neighbours(found, x1, x2, 4)
        else:
            assert_best(found, x1, x2, 4, metric)
        gradients = torch.autograd.grad(found.distances.sum(), (x1, x2))
        dist.all_reduce(gradients[1])
        expected = torch.autograd.grad(knn(x1, x2, 4, metric=metric).distances.sum(), (x1, x2))
        torch.testing.assert_close(gradients, expected)


def case_batches_and_blocks(device):
    check_search(torch.randn(2, 1, 9, 5, device=device), torch.randn(3, 5, 23, device=device).mT, 8, 4)
    with tiny_limits():
        check_search(torch.randn(2, 70, 300, device=device), torch.randn(41, 300, device=device), 18, 20)


def case_ties(device):
    x1, x2 = (torch.randint(3, (rows, 2), device=device).float() for rows in (9, 40))
    check_search(x1, x2, 13, 20)
    # Shards of such different sizes are searched by different kernels, which round differently.
    x1, x2 = points(device, 10, 43, 200)
    x2[-3:] = x2[:3]
    for cut in (3, 40):
        check_search(x1, x2, cut, 43)


def case_ties_of_shards_that_are_laid_out_differently(device):
    for _ in range(20):
        x1, x2 = points(device, 11, 1, 100_000)
        shard = torch.stack([x2, x2], -1)[..., 0] if dist.get_rank() else x2
        with limits(workspace_bytes=2**23):
            assert not distributed.knn(x1, shard, metric="cosine").indices.any()


def case_half_types_are_ordered_before_rounding(device):
    x2 = torch.tensor([[1, 2**-7], [1, 0]], device=device)
    for dtype in HALF_TYPES:
        found = check_search(x2.new_zeros(1, 2, dtype=dtype), x2.to(dtype), 1, 2)
        assert (found.distances.tolist(), found.indices.tolist()) == ([[1, 1]], [[1, 0]])


def case_nan_and_inf(device):
    x1, x2 = points(device, 4, 6, 3)
    x2[0, 0], x2[4, 1], x2[5, 2] = math.nan, math.inf, -math.nan
    assert check_search(x1, x2, 2, 8).indices[0, 3:].tolist() == [4, 0, 5, -1, -1]
    # Each rank lists a bad row, but none of them wins, so the gradients stay finite.
    assert check_search(x1, x2, 2, 3).distances.isfinite().all()


def case_second_derivatives_of_every_metric(device):
    x1, x2 = points(device, 2, 23, 3, torch.float64)

    def hessian(search, rows, options):
        return torch.autograd.functional.hessian(lambda x: search(x, rows, 4, **options).distances.sin().sum(), x1)

    for metric in ("euclidean", "sqeuclidean", "cityblock", "chebyshev", "cosine", "correlation", "inner_product"):
        found = hessian(distributed.knn, x2[own_rows(23, 8)], {"metric": metric})
        torch.testing.assert_close(found, hessian(knn, x2, {"metric": metric}), msg=metric)


def case_second_derivatives(device):
    (x1, x2), (direction1, direction2) = (points(device, 9, 23, 5, torch.float64) for _ in range(2))
    rows, indices = own_rows(23, 8), knn(x1, x2, 4, 3).indices
    grad_output = torch.randn(9, 4, device=device, dtype=torch.float64)

    # Squaring makes grad_output of the search depend on its result.
    def sharded(a, b):
        return distributed.knn(a, b, 4, 3).distances.square()

    def whole(a, b):
        return formula.cdist(a, b, 3).gather(-1, indices).square()

    found = formula.second_order(sharded, (x1, x2[rows]), grad_output, (direction1, direction2[rows]))
    *expected, of_x2 = formula.second_order(whole, (x1, x2), grad_output, (direction1, direction2))
    formula.assert_matches(found, (*expected, of_x2[rows]), torch.float64)


@pytest.mark.parametrize(
    "case",
    [
        case_uneven_and_empty_shards,
        case_every_metric_and_type,
        case_batches_and_blocks,
        case_named_metrics,
        case_half_shards_are_not_copied,
        case_ties,
        case_half_types_are_ordered_before_rounding,
        case_nan_and_inf,
        case_second_derivatives,
        case_second_derivatives_of_every_metric,
    ],
)
def test_sharded_search(ranks, case):
    ranks.run(case)


def case_without_kernels(device):
    with cpu_without_kernels(), native_ops_called() as called:
        for case in (
            case_uneven_and_empty_shards,
            case_ties,
            case_nan_and_inf,
            case_second_derivatives,
            case_named_metrics,
        ):
            case(device)
    assert called == set()


def test_sharded_search_on_a_device_without_kernels(process_groups):
    process_groups["cpu"].run(case_without_kernels)


def case_mixed_dtypes(device):
    x1, x2 = points(device, 9, 23, 5)
    for metric in ("euclidean", "cosine", "inner_product"):
        with pytest.raises(RuntimeError, match=r"same dtype, but are torch\.float32 and torch\.float16"):
            distributed.knn(x1.float(), x2.half(), 4, metric=metric)


def test_sharded_search_refuses_mixed_dtypes(ranks):
    ranks.run(case_mixed_dtypes)


def case_subgroup(device):
    x1, x2 = points(device, 9, 23, 5)
    search = functools.partial(distributed.knn, x1, x2, 4, group=dist.new_group([1]))
    if dist.get_rank() == 1:
        assert_neighbours(search(), x1, x2, 4)
    else:
        with pytest.raises(RuntimeError, match="rank 0 is not in the group"):
            search()


def test_search_within_a_subgroup(process_groups):
    process_groups["cpu"].run(case_subgroup)


def matrix_loss(cloud, target):
    return cdist(cloud, target).sum()


def chamfer_loss(cloud, target):
    found = nearest_both(cloud, target)
    return found.distances1.sum() + found.distances2.where(found.indices2 >= 0, 0).sum()


def case_training(device, loss_of):
    alone = torch.nn.Linear(3, 3, device=device, dtype=torch.float64)
    shared = DistributedDataParallel(copy.deepcopy(alone))
    target, count = torch.randn(11, 3, device=device, dtype=torch.float64), dist.get_world_size()
    for sizes in ((7, 5), (0, 6), (4, 0), (0, 0), (3, 8)):
        clouds = [target.new_empty(size, 3).normal_() for size in sizes[:count]]
        loss_of(shared(clouds[dist.get_rank()]), target).backward()
        (sum(loss_of(alone(cloud), target) for cloud in clouds) / count).backward()
        torch.testing.assert_close([x.grad for x in shared.parameters()], [x.grad for x in alone.parameters()])
        assert alone.weight.grad.any() == any(sizes[:count])
        for model in (shared, alone):
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()


@pytest.mark.parametrize("loss_of", [matrix_loss, chamfer_loss])
def test_data_parallel_training_while_a_cloud_is_empty(ranks, loss_of):
    ranks.run(case_training, loss_of)
