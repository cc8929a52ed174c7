"""limits() and patch() end in any order, can be entered again, and work as decorators."""

import asyncio
import inspect
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.checks import MIB
from torch_cdist_safe import cdist, limits, patch
from torch_cdist_safe._native import limits_in_force

DEFAULTS = (100, 256 * MIB)


def short_launches():
    return limits(launch_ms=5)


def is_in_force():
    return torch.cdist is cdist or limits_in_force() != DEFAULTS


every_scope = pytest.mark.parametrize("scope", [short_launches, patch])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_latest_open_block_decides_each_limit(order):
    limits(launch_ms=50)
    values = [{"launch_ms": 5, "workspace_bytes": MIB}, {"launch_ms": 7}, {"workspace_bytes": 2 * MIB}]
    blocks = {place: limits(**own).__enter__() for place, own in enumerate(values)}
    for place in order:
        blocks.pop(place).__exit__(None, None, None)
        expected = {"launch_ms": 50, "workspace_bytes": 256 * MIB}
        for still_open in blocks:
            expected |= values[still_open]
        assert limits_in_force()._asdict() == expected


def test_a_plain_call_ends_with_the_block_around_it():
    with limits(launch_ms=5):
        limits(launch_ms=6)
        limits(workspace_bytes=MIB)
        assert limits_in_force() == (6, MIB)
    assert limits_in_force() == DEFAULTS


def test_settings_that_are_made_first_and_entered_later():
    first, second = limits(launch_ms=5), limits(launch_ms=7)
    with second, first:
        assert limits_in_force().launch_ms == 5
    assert limits_in_force() == DEFAULTS


@every_scope
def test_generators_that_end_in_the_order_they_began(scope):
    def hold():
        with scope():
            yield

    first, second = hold(), hold()
    next(first), next(second)
    first.close()
    between = is_in_force()
    second.close()
    assert (between, is_in_force()) == (True, False)


@every_scope
def test_one_object_is_entered_again_and_within_itself(scope):
    block = scope()
    for _ in range(2):
        with block:
            with block:
                assert is_in_force()
            assert is_in_force()
        assert not is_in_force()


@every_scope
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_threads_that_overlap(scope, shared):
    all_inside = threading.Barrier(4)

    def overlap():
        all_inside.wait(60)
        return is_in_force()

    def in_own_block():
        with scope():
            return overlap()

    call = scope()(overlap) if shared else in_own_block
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: [call() for _ in range(50)], range(4))) == [[True] * 50] * 4
    assert not is_in_force()


@every_scope
def test_decorated_function(scope):
    @scope()
    def descend(depth, *, error=None):
        """Its own words."""
        if error:
            raise error
        return [*(descend(depth - 1) if depth else ()), is_in_force()]

    assert not is_in_force()
    assert descend(2) == [True] * 3
    with pytest.raises(KeyError):
        descend(0, error=KeyError)
    assert not is_in_force()
    assert (descend.__name__, descend.__doc__) == ("descend", "Its own words.")


@every_scope
def test_decorated_generator(scope):
    seen = []

    @scope()
    def steps():
        try:
            sent = yield is_in_force()
            yield sent, is_in_force()
        except KeyError:
            yield "caught", is_in_force()
        finally:
            seen.append(is_in_force())
        return "done"

    assert inspect.isgeneratorfunction(steps)
    generator = steps()
    assert (next(generator), is_in_force()) == (True, False)
    assert generator.send("sent") == ("sent", True)
    assert generator.throw(KeyError()) == ("caught", True)
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    abandoned = steps()
    next(abandoned)
    abandoned.close()
    assert (seen, is_in_force()) == ([True, True], False)


@every_scope
def test_decorated_coroutines_that_overlap(scope):
    @scope()
    async def wait(turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        return is_in_force()

    async def main():
        calls = wait(1), wait(3)
        return is_in_force(), await asyncio.gather(*calls), is_in_force()

    assert inspect.iscoroutinefunction(wait)
    assert asyncio.run(main()) == (False, [True, True], False)


@every_scope
def test_decorated_async_generator(scope):
    seen = []

    @scope()
    async def steps():
        try:
            await asyncio.sleep(0)
            sent = yield is_in_force()
            yield sent, is_in_force()
        except KeyError:
            yield "caught", is_in_force()
        finally:
            seen.append(is_in_force())

    async def main():
        generator = steps()
        assert (await anext(generator), is_in_force()) == (True, False)
        assert await generator.asend("sent") == ("sent", True)
        assert await generator.athrow(KeyError()) == ("caught", True)
        await generator.aclose()
        assert [step async for step in steps()] == [True, (None, True)]

    assert inspect.isasyncgenfunction(steps)
    asyncio.run(main())
    assert (seen, is_in_force()) == ([True, True], False)
