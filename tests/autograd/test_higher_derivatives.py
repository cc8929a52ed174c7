"""Forward mode, second and later derivatives, and every nesting of torch.func."""

import functools
import itertools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

from support import formula, oracle
from support.allocations import recorded_allocations
from support.checks import HALF_TYPES, NO_MM, described, points, tiny_limits
from support.formula import METRICS, assert_matches, check_second_order, in_float64, options_of, second_order
from torch_cdist_safe import cdist, pdist
from torch_cdist_safe._higher_order import gemm_jvp

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
every_metric = pytest.mark.parametrize("metric", METRICS)


def with_metric(metric):
    return [functools.partial(function, **options_of(metric)) for function in (cdist, formula.cdist)]


def random(device, *shapes, dtype=torch.float64):
    return tuple(torch.randn(shape, device=device, dtype=dtype) for shape in shapes)


@every_metric
def test_gradgradcheck(device, metric):
    inputs = [x.requires_grad_() for x in random(device, (2, 1, 1, 2), (2, 2, 2))]
    assert torch.autograd.gradgradcheck(
        with_metric(metric)[0], inputs, check_fwd_over_rev=True, check_batched_grad=True
    )


@every_metric
def test_every_nesting_of_two(device, metric):
    ours, reference = with_metric(metric)
    x1, x2 = random(device, (2, 2, 3), (3, 3))
    for argnums in (0, 1, (0, 1)):
        expected = jacrev(jacrev(lambda a, b: reference(a, b).sin(), argnums), argnums)(x1, x2)
        for outer, inner in itertools.product((jacrev, jacfwd), repeat=2):
            with described(f"{outer.__name__} of {inner.__name__} by {argnums}"):
                found = outer(inner(lambda a, b: ours(a, b).sin(), argnums), argnums)(x1, x2)
                assert_matches(found, expected, torch.float64)


@pytest.mark.parametrize("metric", [1.0, 1.5, 2.0, 3.0, math.inf, "squared", "pdist"])
def test_every_nesting_of_three(device, metric):
    def of_one_tensor(function):
        return lambda x: (function(x, 2.5) if metric == "pdist" else function(x[:1], x[1:])).sin()

    ours, reference = map(of_one_tensor, (pdist, formula.pdist) if metric == "pdist" else with_metric(metric))
    (x,) = random(device, (3, 2))
    expected = jacrev(jacrev(jacrev(reference)))(x)
    for a, b, c in itertools.product((jacrev, jacfwd), repeat=3):
        with described(f"{a.__name__} of {b.__name__} of {c.__name__}"):
            assert_matches(a(b(c(ours)))(x), expected, torch.float64)


@pytest.mark.parametrize("p", [2.0, 3.0, 4.0, 4.5])
def test_fifth_derivative(device, p):
    start, direction = random(device, (5, 3), (5, 3))

    def fifth(function):
        step = start.new_zeros((), requires_grad=True)
        x = start + step.sin() * direction
        value = function(x[:2], x[2:]).sum()
        for _ in range(5):
            (value,) = torch.autograd.grad(value, step, create_graph=True)
        return value

    assert_matches(*map(fifth, with_metric(p)), torch.float64)


@pytest.mark.parametrize("metric", [2.0, 3.0, "squared"])
def test_hessians_of_each_sample(device, metric):
    x1, x2 = random(device, (3, 4, 2), (2, 5, 2))

    def hessians(function):
        return vmap(hessian(lambda a, b: function(a, b).cos().sum(), (0, 1)), (1, None))(x1, x2)

    def through_vmap(function):
        return hessian(lambda a: vmap(function, (1, None))(a, x2).cos().sum())(x1)

    for transform in (hessians, through_vmap):
        assert_matches(*map(transform, with_metric(metric)), torch.float64)


def test_vmap_makes_one_call(device):
    counts = []
    for samples in (2, 7):
        x1, x2 = random(device, (samples, 3, 2), (4, 2))
        with recorded_allocations() as made:
            vmap(hessian(lambda x, x2=x2: cdist(x, x2, 3).sum()))(x1)
        counts.append(sum(dtype != torch.uint8 for _, dtype in made))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("function", [cdist, torch.ops.torch_cdist_safe.cdist], ids=["function", "op"])
def test_dual_tensors_without_grad_mode(device, function):
    x1, x2, tangent = random(device, (3, 2), (4, 2), (4, 2))
    with forward_ad.dual_level(), torch.no_grad():
        found = forward_ad.unpack_dual(function(x1, forward_ad.make_dual(x2, tangent))).tangent
    assert_matches(found, jvp(lambda b: formula.cdist(x1, b), (x2,), (tangent,))[1], torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_TYPES], ids=str)
@every_metric
def test_narrower_types(device, metric, dtype):
    check_second_order(*with_metric(metric), random(device, (2, 9, 5), (11, 5), dtype=dtype))


@pytest.mark.parametrize("metric", [1.5, 2.0, "squared"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((301, 9), (203, 9)),
        ((3, 40003), (2, 40003)),
        ((9, 5), (9001, 5)),
        ((9001, 5), (9, 5)),
        ((7, 1, 30, 6), (5, 31, 6)),
        ((4, 2), (5001, 3, 2)),
    ],
    ids=str,
)
def test_blocks(device, shapes, metric):
    with tiny_limits():
        check_second_order(*with_metric(metric), random(device, *shapes, dtype=torch.float32))


@pytest.mark.parametrize("metric", [0.5, 1.0, 1.5, 2.0, 3.0, 4.0, "squared"])
def test_equal_rows_and_coordinates(device, metric):
    x1, x2 = random(device, (4, 3), (5, 3))
    x2[0], x2[1, 0] = x1[0], x1[1, 0]
    ours, reference = with_metric(metric)
    check_second_order(ours, reference, (x1, x2))
    check_second_order(lambda x: ours(x, x), lambda x: reference(x, x), (x1,))


@pytest.mark.parametrize("p", [0.5, 1.0, 2.0, 3.0, math.inf])
def test_grad_output_at_zero_distance_is_ignored(device, p):
    x, direction, grad_output = random(device, (4, 3), (4, 3), (4, 4))
    expected = second_order(lambda a: formula.cdist(a, a, p), (x,), grad_output, (direction,))
    for route in (second_order, formula.second_order_forward):
        for spoiled in (math.nan, math.inf):
            found = route(lambda a: cdist(a, a, p), (x,), grad_output.fill_diagonal_(spoiled), (direction,))
            assert_matches(found, expected, torch.float64)


@every_metric
def test_forward_mode_is_the_transpose_of_backward_at_ties(device, metric):
    x1, x2 = (torch.randint(-1, 2, (rows, 3), device=device).double() for rows in (6, 30))
    ours = with_metric(metric)[0]
    assert_matches(jacfwd(ours, (0, 1))(x1, x2), jacrev(ours, (0, 1))(x1, x2), torch.float64)


@pytest.mark.parametrize("scale", [1e25, 1e-25])
@pytest.mark.parametrize("p", [0.5, 2.0, 3.0])
def test_huge_and_tiny_points(device, p, scale):
    with tiny_limits():
        check_second_order(*with_metric(p), [x * scale for x in points(device, 70, 71, 8)])


def test_tiny_difference_beside_a_huge_one(device):
    x = torch.tensor([[1e20, 1e-30]], device=device)
    found = jacfwd(cdist)(x, 0 * x, 0.5)
    oracle.assert_gradients((found[0, 0], None), x, 0 * x, x.new_ones(1, 1), 0.5)


@pytest.mark.parametrize("shapes", [((0, 3), (4, 3)), ((4, 3), (0, 3)), ((2, 0), (4, 0)), ((0, 2, 3), (4, 3))], ids=str)
def test_empty_inputs(device, shapes):
    inputs = random(device, *shapes)
    for p, route in itertools.product((1, 2, 3), (second_order, formula.second_order_forward)):
        result = cdist(*inputs, p)
        found = route(functools.partial(cdist, p=p), inputs, torch.ones_like(result), inputs)
        assert [x.shape for x in found] == [x.shape for x in (result, *inputs)]
        assert not any(x.any() for x in found)


def assert_each_tangent(x1, x2, tangents, **options):
    """Each entry, to 1e-5 of the length of that pair's relative motion."""
    with tiny_limits():
        found = jvp(functools.partial(cdist, **options), (x1, x2), tangents)[1]
    expected = jvp(formula.cdist, *in_float64(((x1, x2), tangents)))[1]
    assert ((found - expected).abs() <= 1e-5 * oracle.distances(*tangents)).all()


@pytest.fixture
def products_made(monkeypatch):
    made, original = [], gemm_jvp.try_jvp
    monkeypatch.setattr(gemm_jvp, "try_jvp", lambda *args: made.append(original(*args)) or made[-1])
    return made


@pytest.fixture
def coarse_matmul():
    earlier = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision(earlier)


def test_matrix_product_on_hard_data(device, products_made, coarse_matmul):
    x, other = points(device, 150, 150, 33)
    outlier = x.clone()
    outlier[0] = 1e30
    tangents = points(device, 150, 150, 33)
    for pair in ((x, x), (x, x + 1e-6 * other), (x + 3e4, other + 3e4), (outlier, x.nextafter(other))):
        assert_each_tangent(*pair, tangents)
    offset = (x + 3e6, other + 3e6)
    assert_each_tangent(*offset, offset)
    assert products_made == [True] * 5


def test_rows_that_differ_only_in_tiny_coordinates(device):
    """As saturated softmax outputs do."""
    x1, x2 = (1e-25 * x for x in points(device, 100, 101, 8))
    for x in (x1, x2):
        x[::2, 0] = x[1::2, 1] = 1
    tangents = points(device, 100, 101, 8)
    assert_each_tangent(x1, x2, tangents, compute_mode=NO_MM)
    if device == "cpu":
        assert_each_tangent(x1, x2, tangents)
    with tiny_limits():
        assert (jvp(cdist, (x1, x2), tangents)[1].abs() <= 10).all()


def test_nan_spoils_only_its_own_tangents(device, products_made):
    x1, x2 = points(device, 100, 101, 8)
    x1[3, 2], x2[5, 0] = math.nan, math.inf
    tangents = points(device, 100, 101, 8)
    with tiny_limits():
        found = jvp(cdist, (x1, x2), tangents)[1]
    expected = jvp(formula.cdist, *in_float64(((x1, x2), tangents)))[1]
    assert products_made == [True]
    assert torch.equal(found.isfinite(), expected.isfinite())
    assert_matches(found.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0), torch.float32)


def test_gradient_of_a_gradient_penalty(device):
    x1, x2 = random(device, (6, 3), (7, 3))

    def penalty_gradient(function):
        slope = grad(lambda a: function(a, x2).neg().logsumexp(-1).sum())
        return grad(lambda a: (slope(a).norm(dim=-1) - 1).square().mean())(x1)

    assert_matches(penalty_gradient(cdist), penalty_gradient(formula.cdist), torch.float64)
