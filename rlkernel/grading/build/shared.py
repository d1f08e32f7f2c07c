"""Does a job once for all who ask for it at the same time."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedJobs(Generic[T]):
    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[T]] = {}
        self._waiting: Counter[str] = Counter()

    async def run(self, key: str, job: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """The job is cancelled when the last who waits for it is."""
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(job())
        task = self._tasks[key]
        self._waiting[key] += 1
        try:
            return await asyncio.shield(task)
        finally:
            self._waiting[key] -= 1
            if not self._waiting[key]:
                del self._tasks[key], self._waiting[key]
                if task.cancel():
                    await asyncio.wait([task])
