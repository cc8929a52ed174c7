"""The planner keeps its limits, on any card and at sizes that no machine holds. No GPU is needed."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

import pytest
import torch

from support.cards import A100, CARDS, GTX_1650, H100, RTX_4090, RTX_5090, Card
from support.regimes import FEW_SMS, MINIATURES, REGIMES, SPLIT_SEARCHES
from torch_cdist_safe import limits
from torch_cdist_safe._api.explain import planner
from torch_cdist_safe._native import C

hypothesis = pytest.importorskip("hypothesis")
given, settings, st = hypothesis.given, hypothesis.settings, pytest.importorskip("hypothesis.strategies")

LISTED = 300
seeded = settings(max_examples=400, derandomize=True, deadline=None, database=None)


class Call(NamedTuple):
    batch1: int
    batch2: int
    rows: int
    cols: int
    features: int
    p: float = 2
    dtype: torch.dtype = torch.float32
    card: Card = H100
    launch_ms: float = 100
    workspace_bytes: int = 2**28
    allow_mm: bool = False

    def planner(self, max_launches):
        x1 = torch.empty(self.batch1, self.rows, self.features, dtype=self.dtype, device="meta")
        x2 = torch.empty(self.batch2, self.cols, self.features, dtype=self.dtype, device="meta")
        with limits(launch_ms=self.launch_ms, workspace_bytes=self.workspace_bytes):
            return planner(x1, x2, self.p, self.allow_mm, C.Device(self.card.capability, *self.card), max_launches)

    def plans(self, max_launches=LISTED):
        return self.planner(max_launches).forward(1), self.planner(max_launches).backward(1)

    def search_plan(self, k, max_launches=LISTED):
        return self._replace(allow_mm=True).planner(max_launches).search(k)

    def search_backward_plans(self, k, max_launches=LISTED):
        return [self.planner(max_launches).search_backward(k, side) for side in (0, 1)]

    def passes(self, max_launches=LISTED):
        return [step for plan in self.plans(max_launches) for step in plan["passes"]]


@st.composite
def calls(draw, max_bits):
    """The four sizes share a budget of bits, so that each of them is sometimes huge."""
    sizes = []
    for _ in range(4):
        bits = draw(st.integers(0, min(max_bits, 34)))
        sizes.append(draw(st.integers(max(1, 2**bits // 2), 2**bits)))
        max_bits -= bits
    batch, rows, cols, features = draw(st.permutations(sizes))
    return Call(
        *draw(st.sampled_from([(batch, batch), (batch, 1), (1, batch)])),
        rows,
        cols,
        features,
        draw(st.sampled_from([0, 0.5, 1, 2, 2, 2, 3, math.inf])),
        draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16])),
        draw(st.sampled_from(list(CARDS.values()))),
        draw(st.sampled_from([1, 5, 100, math.inf])),
        draw(st.sampled_from([2**20, 3 * 2**20 + 1, 2**28, 2**40])),
        draw(st.booleans()),
    )


def is_reducing(step, launch):
    return launch["kernel"] != step["kernel"] and launch["kernel"].startswith("reduce")


def is_selecting(launch):
    return launch["kernel"] in (
        "select_nearest",
        "merge_lists",
        "sample_splits",
        "select_long",
        "merge_runs",
        "copy_lists",
    )


def serves_a_gemm(step, launch):
    return launch["kernel"] != step["kernel"] and not is_reducing(step, launch)


@seeded
@given(calls(max_bits=56), st.sampled_from([1, 10, 33, 128, 1000]))
def test_no_launch_passes_a_limit(call, k):
    hypothesis.assume(max(call.batch1, call.batch2) * call.rows * k < 2**63)  # larger lists are refused
    plans = *call.plans(20), call.search_plan(k, 20), *call.search_backward_plans(k, 20), call.planner(20).copy()
    assert_within_limits(call, plans)


@seeded
@given(calls(max_bits=44), st.sampled_from([129, 3000, 10**5, 10**7, 10**9]))
def test_no_launch_for_a_long_list_passes_a_limit(call, k):
    plan = call.search_plan(k, 60)
    assert_within_limits(call, [plan])
    assert all(len(step["launches"]) == min(step["launch_count"], 60) for step in plan["passes"])


@seeded
@given(calls(max_bits=44), st.integers(1, 14), st.integers(17, 4096), st.sampled_from([1, 40, 3000, 10**7]))
def test_no_launch_of_a_search_that_normalises_passes_a_limit(call, rows, features, k):
    dtype = torch.float32 if call.dtype == torch.float64 else call.dtype
    call = call._replace(batch1=1, batch2=1, rows=rows, features=features, dtype=dtype)
    plan = call.planner(60).normalizing_search(k)
    hypothesis.assume(plan)
    assert [step["kernel"] for step in plan["passes"]] == ["cosine_bounds"]
    assert_within_limits(call, [plan])
    assert plan["passes"][0]["tile"][1] >= max(launch["size"][1] for launch in plan["passes"][0]["launches"])


@pytest.mark.parametrize(
    ("features", "dtype", "few", "many"),
    [(32, torch.float16, 1, 2), (100, torch.float32, 6, 16), (768, torch.bfloat16, 3, 8), (4096, torch.float32, 2, 6)],
)
def test_a_search_normalises_as_it_reads_only_for_few_queries(features, dtype, few, many):
    for rows in (1, few, many, 1000, 2**40):
        plan = Call(1, 1, rows, 10**6, features, dtype=dtype).planner(60).normalizing_search(10)
        assert (plan is not None) == (rows <= few), rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("features", [768, 3072, 4096])
def test_one_wide_query_takes_one_chunk(features, dtype):
    call = Call(1, 1, 1, 100_000, features, dtype=dtype)
    for plan in (call.search_plan(10), call.planner(60).normalizing_search(10)):
        assert_within_limits(call, [plan])
        assert [launch["kernel"] for launch in plan["passes"][0]["launches"][1:]] == ["select_nearest", "merge_lists"]


@pytest.mark.parametrize(
    ("rows", "k", "kernel"),
    [(4096, 32, "select_nearest"), (130, 40, "select_long"), (130, 128, "select_long"), (65536, 40, "select_nearest")],
)
def test_a_block_takes_a_shorter_list_if_rows_are_few(rows, k, kernel):
    gemm = Call(1, 1, rows, 80021, 128).search_plan(k)["passes"][0]
    assert {launch["kernel"] for launch in gemm["launches"] if is_selecting(launch)} == {kernel}


@pytest.mark.parametrize("k", [129, 1000])
def test_the_splits_of_one_query_are_sampled(k):
    (direct,) = Call(1, 1, 1, 300007, 512).search_plan(k)["passes"]
    assert [launch["kernel"] for launch in direct["launches"]][1:3] == ["sample_splits", "select_long"]


@pytest.mark.parametrize(("features", "most"), [(128, 4000), (768, 2000), (1536, 1000), (4096, 200)])
def test_no_list_loses_the_gemm_to_the_time_limit(features, most):
    for k in (10, 32, 33, 128, 129, most // 2, most):
        passes = Call(1, 1, 1024, 10**6, features).search_plan(k)["passes"]
        assert passes[0]["kernel"] == "group_min_gemm", k


def test_a_block_of_a_search_takes_several_tiles_if_the_device_stays_full():
    assert Call(1, 1, 4096, 10**6, 128).search_plan(10)["passes"][0]["tile"][2] > 512
    assert Call(1, 1, 1024, 4000, 512).search_plan(10)["passes"][0]["tile"][2] == 128


@pytest.mark.parametrize("card", CARDS.values(), ids=list(CARDS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_search_by_the_gemm_fits_in_shared_memory(card, dtype):
    C.switch_planner(prefers_gemm=True)
    for features in (40, 2100):
        call = Call(1, 1, 4096, 100_000, features, dtype=dtype, card=card)
        assert_within_limits(call, [call.search_plan(10)])


@pytest.mark.parametrize(("features", "launch_ms"), [(128, 1), (500, 1), (50_000, 100)])
def test_the_pairs_of_wide_rows_are_written_in_time(features, launch_ms):
    call = Call(1, 1, 1000, 5000, features, launch_ms=launch_ms)
    assert_within_limits(call, [call.planner(LISTED).tree_search(3000)["pairs"]])


def test_faster_memory_does_not_give_a_narrow_backward_to_the_gemm():
    for card in (H100, H100._replace(bytes_per_ns=4800)):
        backward = Call(1, 1, 16381, 16381, 30, card=card, allow_mm=True).plans()[1]
        assert {step["kernel"] for step in backward["passes"]} == {"gradient_tiles"}


@settings(seeded, max_examples=150)
@given(calls(max_bits=48), st.sampled_from([0, 3, 4]), st.sampled_from([1, 5, 16]))
def test_no_launch_of_a_reduction_passes_a_limit(call, profile, columns):
    assert_within_limits(call, call.planner(5).reduction(profile, columns))


def assert_within_limits(call, plans):
    for plan in plans:
        assert plan["workspace_bytes"] <= call.workspace_bytes
        for step in plan["passes"]:
            assert step["workspace_bytes"] <= plan["workspace_bytes"]
            # The driver reserves 1 KiB, and the kernels also have static shared memory.
            assert step["shared_bytes"] <= call.card.shared_bytes_per_sm - 2048
            for launch in step["launches"]:
                x, y, z = launch["grid"]
                assert 1 <= x < 2**31 and 1 <= y <= 65535 and 1 <= z <= 65535
                assert 32 <= launch["threads"] <= 1024 and launch["threads"] % 32 == 0
                assert launch["worst_ms"] <= call.launch_ms
                if launch["lanes"]:
                    assert x * launch["threads"] // launch["lanes"] < 2**32
                if step["splits"] > 1 and not is_selecting(launch):
                    element_bytes = 8 if call.dtype == torch.float64 else 4
                    assert math.prod(launch["size"]) * launch["splits"] * element_bytes <= step["workspace_bytes"]


@seeded
@given(calls(max_bits=31), st.integers(1, 16), st.sampled_from([1, 16, 100, 1000]))
def test_no_launch_of_a_tree_passes_a_limit(call, features, k):
    batch = max(call.batch1, call.batch2)
    call = call._replace(batch1=batch, batch2=batch, features=features, p=max(call.p, 1))
    stages = call.planner(20).tree_search(k)
    assert stages["build"]["workspace_bytes"] <= 10 * batch * call.cols + 2**13
    for name, plan in stages.items():
        assert name == "build" or plan["workspace_bytes"] <= call.workspace_bytes
        for step in plan["passes"]:
            assert step["shared_bytes"] <= 48 * 1024
            for launch in step["launches"]:
                assert 1 <= launch["grid"][0] < 2**31 and launch["grid"][1:] == (1, 1)
                assert launch["worst_ms"] <= call.launch_ms, step["kernel"]
    # The launches of a walk have time for 2^18 candidates a query, in case nothing can be pruned.
    (walk,) = stages["walk"]["passes"]
    terms = batch * call.rows * min(call.cols, 2**18) * features
    assert walk["launch_count"] * call.launch_ms >= 2 * terms / call.card.instructions_per_ms(call.dtype)


@seeded
@given(calls(max_bits=56))
def test_estimates_never_beat_the_cards_peak(call):
    for step in call.passes(max_launches=4):
        launch = step["launches"][0]
        if step["kernel"].startswith("reduce") or step["kernel"].endswith("gemm"):
            continue
        k_size = min(step["k_size"], step["split_length"] * launch["splits"])
        terms = math.prod(launch["size"]) * (call.features if step["kernel"] == "gradient_low_dim" else k_size)
        share = (launch["end_block"] - launch["first_block"]) / math.prod(launch["grid"][:2])
        assert launch["worst_ms"] >= 2 * terms * share / call.card.instructions_per_ms(call.dtype)


def blocks_needed(step, launch):
    """The grid that the kernel needs to reach all of the launch's box."""
    batches, rows, cols = launch["size"]
    _, tile_rows, tile_cols = (1, 1, 1) if is_reducing(step, launch) else step["tile"]
    if launch["lanes"]:
        items = batches * math.ceil(rows / tile_rows) * math.ceil(cols / tile_cols)
        splits = 1 if is_reducing(step, launch) else launch["splits"]
        return math.ceil(items * launch["lanes"] / launch["threads"]), splits, 1
    phases = step["row_phases"]
    across = math.ceil((cols + phases - 1) / tile_cols)
    return across * launch["splits"], math.ceil(rows / (tile_rows * phases)) * phases, batches


def boxes_computed(step, launch):
    """Boxes as ranges over batches, rows, columns and splits. A launch that idles some blocks has several."""
    box = [(start, start + size) for start, size in zip(launch["origin"], launch["size"], strict=True)]
    box.append((launch["first_split"], launch["first_split"] + launch["splits"]))
    across, down, _ = launch["grid"]
    first, end = launch["first_block"], launch["end_block"]
    if (first, end) == (0, across * down):
        return [box]
    _, tile_rows, tile_cols = step["tile"]

    def part(axis, tile, begin, stop):
        return box[axis][0] + begin * tile, min(box[axis][0] + stop * tile, box[axis][1])

    cuts = sorted({0, min(1, down), down - 1, down})
    return [
        [
            box[0],
            part(1, tile_rows, top, bottom),
            part(2, tile_cols, max(first - top * across, 0), end - top * across),
            box[3],
        ]
        for top, bottom in itertools.pairwise(cuts)
    ]


def corners(boxes):
    """Signed corners are the derivative of how often each point is covered, so equal corners mean equal cover."""
    signed = Counter()
    for box in boxes:
        for choice in itertools.product((0, 1), repeat=len(box)):
            signed[tuple(ends[end] for ends, end in zip(box, choice, strict=True))] += (-1) ** sum(choice)
    return {corner: count for corner, count in signed.items() if count}


@seeded
@given(calls(max_bits=38))
def test_each_entry_and_split_is_covered_once(call):
    for step in call.passes():
        launches = step["launches"]
        assert len(launches) == min(step["launch_count"], LISTED)
        launches = [launch for launch in launches if not serves_a_gemm(step, launch)]
        assert (step["splits"] - 1) * step["split_length"] < max(step["k_size"], 1)
        assert step["splits"] * step["split_length"] >= step["k_size"]
        for launch in launches:
            assert all(has >= needs for has, needs in zip(launch["grid"], blocks_needed(step, launch), strict=True))
        if step["launch_count"] > LISTED:
            continue
        whole = corners([[(0, size) for size in (*step["size"], step["splits"])]])
        for _, group in itertools.groupby(sorted(launches, key=lambda x: x["kernel"]), key=lambda x: x["kernel"]):
            assert corners([box for launch in group for box in boxes_computed(step, launch)]) == whole


@seeded
@given(calls(max_bits=56))
def test_passes_span_the_results(call):
    forward, backward = call.plans(max_launches=1)
    batch = max(call.batch1, call.batch2)
    assert len(forward["passes"]) == 1 + (forward["passes"][0]["kernel"] == "distance_gemm")
    for step in forward["passes"]:
        assert (math.prod(step["size"]), step["k_size"]) == (batch * call.rows * call.cols, call.features)
    written = [math.prod(step["size"]) for step in backward["passes"] if step["kernel"] != "gradient_low_dim"]
    fused = backward["passes"][0]
    if fused["kernel"] == "gradient_low_dim":
        # With one tile along an axis, the fused pass writes the other axis's gradient itself.
        (batches, rows, cols), (_, tile_rows, tile_cols) = fused["size"], fused["tile"]
        direct = [rows] * (cols <= tile_cols) + [cols] * (rows <= tile_rows)
        written += [batches * count * call.features for count in direct]
    assert sorted(written) == sorted([call.batch1 * call.rows * call.features, call.batch2 * call.cols * call.features])


@pytest.mark.parametrize("sizes", [(0, 0, 5, 6, 3), (2, 2, 0, 0, 3), (1, 0, 0, 6, 3)])
def test_empty_results_launch_nothing(sizes):
    assert Call(*sizes).passes() == []


@pytest.mark.parametrize(("batch", "rows", "cols", "features"), list(itertools.product((0, 5), repeat=4)))
def test_an_empty_search_plans_only_what_it_must_write(batch, rows, cols, features):
    def written(plan):
        assert all(min(launch["grid"]) >= 1 for step in plan["passes"] for launch in step["launches"])
        assert all(len(step["launches"]) == step["launch_count"] > 0 for step in plan["passes"])
        return [step["size"] for step in plan["passes"]]

    call = Call(batch, batch, rows, cols, features)
    assert [math.prod(size[:2]) for size in written(call.search_plan(3))] == [batch * rows] * (batch * rows > 0)


def test_grids_spill_from_y_and_z_into_more_launches():
    for call, axis in [(Call(200_000, 200_000, 64, 64, 64), 2), (Call(1, 1, 20_000_000, 128, 8), 1)]:
        step = call._replace(launch_ms=math.inf).passes()[0]
        assert step["launches"][0]["grid"][axis] == 65535
        assert step["launch_count"] > 1


def test_slow_float64_takes_more_launches():
    call = Call(1, 1, 8192, 8192, 512, p=1, dtype=torch.float64, card=RTX_4090, launch_ms=5)
    fast = call._replace(card=RTX_4090._replace(float64_slowdown=2))
    assert call.passes()[0]["launch_count"] > 16 * fast.passes()[0]["launch_count"]


@pytest.mark.parametrize(
    ("sizes", "p", "forward", "backward"),
    [
        ((1, 1, 16384, 16384, 3), 2, ("distance_tiles", (1, 128, 128)), "gradient_low_dim"),
        ((70000, 70000, 20, 20, 2), 1, ("distance_skinny", (1, 7, 4)), "gradient_small"),
        ((1, 1, 16, 262144, 144), 1, ("distance_tiles", (1, 32, 128)), "gradient_tiles"),
        ((1, 1, 262144, 16, 144), 1, ("distance_tiles", (1, 128, 16)), "gradient_tiles"),
        ((1, 1, 16, 16, 1000000), 2, ("distance_tiles", (1, 16, 16)), "gradient_tiles"),
    ],
)
def test_each_regime_gets_its_kernel(sizes, p, forward, backward):
    first, second, *_ = Call(*sizes, p=p).passes()
    assert (first["kernel"], first["tile"]) == forward
    assert second["kernel"] == backward


def test_launches_overlap_only_where_no_display_waits():
    call = Call(1, 1, 8192, 8192, 10000, p=3)
    for step in call.passes():
        assert [launch["overlaps"] for launch in step["launches"]] == [False] + [True] * (step["launch_count"] - 1)
    for card in (A100, RTX_4090, RTX_5090):
        assert not any(launch["overlaps"] for step in call._replace(card=card).passes() for launch in step["launches"])


def test_the_miniatures_reach_all_that_the_regimes_do():
    def reached(shapes, card):
        found = set()
        for (b, m, n, d), (dtype, p) in itertools.product(shapes.values(), metrics):
            for step in Call(b, b, m, n, d, p, dtype, card).passes():
                kernel = step["kernel"]
                found.add((dtype, kernel, step["tile"] if kernel == "distance_tiles" else None))
                found |= {(kernel, "split-K", step["splits"] > 1), (dtype, "shifted", step["row_phases"] > 1)}
        return found

    metrics = (torch.float32, 1), (torch.float32, 2), (torch.float64, 2), (torch.float64, 3)
    share = FEW_SMS / H100.num_sms
    small = H100._replace(num_sms=FEW_SMS, bytes_per_ns=share * H100.bytes_per_ns)
    assert reached(REGIMES, H100) - reached(MINIATURES, small) == set()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_wide_euclidean_rows_get_the_gemm_where_it_is_allowed(dtype):
    def kernels(call):
        return {step["kernel"] for step in call.passes()}

    call = Call(1, 1, 8192, 8192, 256, dtype=dtype, allow_mm=True)
    for card in (H100, A100):
        assert kernels(call._replace(card=card)) == {"distance_gemm", "distance_tiles", "gradient_gemm"}
    for other in (call._replace(allow_mm=False), call._replace(card=GTX_1650), call._replace(p=3)):
        assert kernels(other) == {"distance_tiles", "gradient_tiles"}


@seeded
@given(st.integers(1, 6), st.integers(500, 9000), st.integers(500, 9000), st.integers(64, 900), st.integers(20, 28))
def test_the_gemm_finds_its_operands_packed(batch, rows, cols, features, workspace_bits):
    call = Call(batch, batch, rows, cols, features, workspace_bytes=2**workspace_bits, launch_ms=5, allow_mm=True)
    for step in call.passes():
        holds = {}
        for launch in step["launches"]:
            (b, i, j), (batches, m, n) = launch["origin"], launch["size"]
            of_y = b, batches, j, n, launch["first_split"], launch["splits"]
            needs = {"find_centres": (b, batches), "pack_y": of_y}
            needs |= {"transpose_y": of_y} if step["kernel"] == "gradient_gemm" else {"pack_x": (b, batches, i, m)}
            if any(other["kernel"] == "compare_pivots" for other in step["launches"][:2]):
                needs |= {name.replace("pack", "assign"): part for name, part in needs.items()}
                needs["compare_pivots"] = b, batches
            if launch["kernel"] in needs:
                holds[launch["kernel"]] = needs[launch["kernel"]]
            elif launch["kernel"].endswith("gemm"):
                assert holds == needs


@seeded
@given(st.integers(1, 6), st.integers(500, 9000), st.integers(500, 9000), st.integers(64, 900), st.integers(20, 28))
def test_what_the_gemm_leaves_out_is_recomputed_for_each_chunk(batch, rows, cols, features, workspace_bits):
    call = Call(batch, batch, rows, cols, features, workspace_bytes=2**workspace_bits, launch_ms=5, allow_mm=True)
    for step in call.passes():
        if not step["kernel"].endswith("gemm") or step["launch_count"] > LISTED:
            continue
        needed = 0
        for launch in step["launches"]:
            batches, m, n = launch["size"]
            if launch["kernel"].startswith("recompute"):
                needed -= math.prod(launch["grid"])
            elif launch["kernel"] != "pivot_terms":
                assert needed <= 0
            if launch["kernel"] == "distance_gemm":
                needed = batches * math.ceil(m / 16) * math.ceil(n / 4096)
            elif launch["kernel"] == "gradient_gemm":
                needed = batches * math.ceil(m / 4) * math.ceil(n / 256)
        assert needed <= 0


@seeded
@given(calls(max_bits=36), st.sampled_from([1, 10, 128]))
def test_a_search_selects_from_each_chunk_once(call, k):
    for step in call.search_plan(k)["passes"]:
        assert len(step["launches"]) == min(step["launch_count"], LISTED)
        if step["launch_count"] > LISTED:
            continue
        chunks, needed = {}, {}
        for launch in step["launches"]:
            box = launch["origin"], launch["size"]
            if step["kernel"] == "select_nearest":
                chunks.setdefault(box, 0)
            if launch["kernel"] == step["kernel"] != "select_nearest":
                assert all(has >= needs for has, needs in zip(launch["grid"], blocks_needed(step, launch), strict=True))
                assert chunks.setdefault(box, 0) == 0
            elif launch["kernel"] in ("select_nearest", "select_long"):
                assert box == next(reversed(chunks)) and launch["first_block"] == chunks[box]
                chunks[box] += launch["grid"][0]
                rows = launch["size"][0] * launch["size"][1]
                needed[box] = rows * launch["splits"] if launch["kernel"] == "select_long" else math.ceil(rows / 4)
        assert chunks == needed
        boxes = [[(start, start + count) for start, count in zip(*box, strict=True)] for box in chunks]
        assert corners(boxes) == corners([[(0, size) for size in step["size"]]])
        assert math.prod(step["size"]) == max(call.batch1, call.batch2) * call.rows * call.cols


@pytest.mark.parametrize(
    ("sizes", "k", "kernel"),
    [
        ((1, 1, 102400, 102400, 3), 16, "group_min_tiles"),
        ((1, 1, 10000, 1000000, 128), 10, "group_min_gemm"),
        ((1, 1, 1024, 1000000, 128), 129, "group_min_gemm"),
        ((1, 1, 4096, 1000000, 128), 1000, "group_min_gemm"),
        ((1, 1, 1, 1000000, 768), 10, "distance_skinny"),
        ((1, 1, 1, 10000000, 3), 10, "distance_skinny"),
        ((1, 1, 30, 40, 8), 3, "select_nearest"),
    ],
)
def test_each_regime_of_search_gets_its_kernel(sizes, k, kernel):
    assert Call(*sizes).search_plan(k)["passes"][0]["kernel"] == kernel


@pytest.mark.parametrize(("n", "k", "kernel"), SPLIT_SEARCHES)
def test_the_splits_of_a_row_get_their_merge(n, k, kernel):
    (step,) = Call(1, 1, 2, n, 2).search_plan(k)["passes"]
    assert kernel in {launch["kernel"] for launch in step["launches"]}


@pytest.mark.parametrize("k", [1000, 10**6])
def test_a_long_list_of_one_row_is_sorted_by_the_whole_card(k):
    (step,) = Call(1, 1, 1, 10**6, 768).search_plan(k)["passes"]
    (selection,) = (launch for launch in step["launches"] if launch["kernel"] == "select_long")
    assert selection["grid"][0] >= H100.num_sms / 2 and step["launch_count"] <= 5 + math.log2(selection["grid"][0]) + 1


@pytest.mark.parametrize(
    ("sizes", "k", "launches"),
    [((1, 1, 25088, 20000, 1536), 9, 6), ((16, 16, 2048, 2048, 3), 1, 3), ((1, 1, 1, 10**7, 3), 16, 2)],
)
def test_the_backward_of_a_search_takes_few_launches(sizes, k, launches):
    outgoing, incoming = (
        sum(step["launch_count"] for step in plan["passes"]) for plan in Call(*sizes).search_backward_plans(k)
    )
    assert (outgoing, incoming) == (1, launches)


def test_a_batch_of_queries_against_one_set_is_one_matrix():
    assert Call(200, 1, 1, 2000, 128).passes()[0]["size"] == (1, 200, 2000)


def steps_of_a_reduction(call, profile, columns=1):
    plans = call.planner(LISTED).reduction(profile, columns)
    return [step for plan in plans for step in plan["passes"]]


@pytest.mark.parametrize("profile", [0, 4], ids=["rbf", "logsumexp"])
@pytest.mark.parametrize("features", [64, 512])
def test_wide_reductions_get_the_gemms_where_there_are_any(features, profile):
    for card in (H100, A100, RTX_4090, GTX_1650):
        steps = steps_of_a_reduction(Call(1, 1, 8192, 8192, features, card=card), profile)
        gemms = {step["kernel"] for step in steps if step["kernel"].endswith("gemm")}
        assert gemms == (set() if card == GTX_1650 else {"row_sums_gemm", "gradient_gemm"})


@settings(seeded, max_examples=150)
@given(st.integers(1, 6), st.integers(2000, 9000), st.integers(2000, 9000), st.integers(64, 900), st.integers(23, 28))
def test_each_split_of_a_wide_reduction_is_added_up(batch, rows, cols, features, workspace_bits):
    call = Call(batch, batch, rows, cols, features, workspace_bytes=2**workspace_bits, launch_ms=5)
    for step in steps_of_a_reduction(call, 0, 3):
        launches = step["launches"]
        assert len(launches) == min(step["launch_count"], LISTED)
        if step["kernel"] != "row_sums_gemm" or step["launch_count"] > LISTED:
            continue
        gemms = [launch for launch in launches if launch["kernel"] == "row_sums_gemm"]
        whole = corners([[(0, size) for size in (*step["size"], 1)]])
        assert corners([box for launch in gemms for box in boxes_computed(step, launch)]) == whole
        for gemm in gemms:
            parts = [x for x in launches if x["kernel"] == "recompute_row_sums" and x["origin"] == gemm["origin"]]
            assert [part["first_block"] for part in parts] == [0] + [part["end_block"] for part in parts[:-1]]
            _, m, n = gemm["size"]
            assert parts[-1]["end_block"] >= math.ceil(m / 32) * math.ceil(n / 2048)
