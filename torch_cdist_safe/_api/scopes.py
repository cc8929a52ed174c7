"""What limits() and patch() share. Each takes effect at once, and its result is a context manager and a decorator."""

import abc
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Scope(abc.ABC):
    """Its first `with` takes over the effect of making it. Each later one has an effect of its own."""

    @abc.abstractmethod
    def __enter__(self) -> Any: ...

    @abc.abstractmethod
    def __exit__(self, *exception: object) -> None: ...

    @abc.abstractmethod
    def _withdraw(self) -> None:
        """Ends the effect of making it, unless a `with` has taken that over."""

    def __call__(self, function: Function) -> Function:
        """As a decorator it is in force only during each call, and for a generator only until it yields."""
        self._withdraw()

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def call_and_wait(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, given = generator.send, None
            while True:
                try:
                    with self:
                        item = resume(given)
                except StopIteration as end:
                    return end.value
                try:
                    resume, given = generator.send, (yield item)
                except BaseException as error:
                    resume, given = generator.throw, error

        async def generate_and_wait(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            generator = function(*args, **kwargs)
            resume, given = generator.asend, None
            while True:
                try:
                    with self:
                        item = await resume(given)
                except StopAsyncIteration:
                    return
                try:
                    resume, given = generator.asend, (yield item)
                except BaseException as error:
                    resume, given = generator.athrow, error

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.isasyncgenfunction(function):
            wrapper = generate_and_wait
        elif inspect.iscoroutinefunction(function):
            wrapper = call_and_wait
        return cast(Function, functools.wraps(function)(wrapper))
