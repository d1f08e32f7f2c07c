"""Does identical work once."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Memo(Generic[Value]):
    """Shares work in flight, cancels it when its last caller leaves, and remembers the newest results."""

    def __init__(
        self, size: int, worth_keeping: Callable[[Value], bool] = lambda value: True, *, awaits_cancelled: bool = False
    ) -> None:
        """With `awaits_cancelled`, the last caller leaves only once the work has cleaned up."""
        self.hits = 0
        self._size, self._worth_keeping, self._awaits_cancelled = size, worth_keeping, awaits_cancelled
        self._done: OrderedDict[Hashable, Value] = OrderedDict()
        self._running: dict[Hashable, asyncio.Task[Value]] = {}
        self._callers: Counter[asyncio.Task[Value]] = Counter()

    @property
    def tasks(self) -> list[asyncio.Task[Value]]:
        return list(self._callers)

    def known(self, key: Hashable) -> Value | None:
        return self._done.get(key)

    async def get(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, Value]], *, fresh: bool = False) -> Value:
        if not fresh and key in self._done:
            self.hits += 1
            self._done.move_to_end(key)
            return self._done[key]
        if fresh or key not in self._running:
            self._running[key] = asyncio.create_task(work())
        else:
            self.hits += 1
        task = self._running[key]
        self._callers[task] += 1
        try:
            value = await asyncio.shield(task)
        finally:
            self._callers[task] -= 1
            if not self._callers[task]:
                del self._callers[task]
                if self._running.get(key) is task:
                    del self._running[key]
                if task.cancel() and self._awaits_cancelled:
                    await asyncio.wait([task])
        if self._worth_keeping(value):
            self._done[key] = value
            while len(self._done) > self._size:
                self._done.popitem(last=False)
        return value
