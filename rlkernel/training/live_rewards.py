"""Gives GRPO its reward server: the one that the config names, or else one that lives as long as the training."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager
from threading import Thread
from typing import Any, TypeVar

from rlkernel.data.views.config import RULE_COLUMNS
from rlkernel.errors import UsageError
from rlkernel.grading.connect import open_grader
from rlkernel.grading.requests import read_token
from rlkernel.grading.server import Server, ServerConfig
from rlkernel.training.config import TrainConfig
from rlkernel.training.rewards import KernelReward
from rlkernel.types import Rules

Result = TypeVar("Result")


@contextmanager
def live_rewards(config: TrainConfig, first_row: dict[str, Any], processes: int) -> Iterator[KernelReward]:
    """Vets `first_row`'s problem, so that a grader that cannot work fails before the model is loaded."""
    if config.grader.url is None and config.grader.name == "local" and (processes > 1 or config.grpo.vllm_url):
        raise UsageError("GRPO on several cards needs grader.url=, for an `rlkernel serve` with cards of its own")
    rules = Rules(**{name: first_row[name] for name in RULE_COLUMNS})
    stack = AsyncExitStack()

    async def start() -> str:
        grader = await stack.enter_async_context(open_grader(config.grader))
        await grader.vet(first_row["problem"], rules)
        if config.grader.url:
            return config.grader.url
        server = Server(grader, ServerConfig(port=0, grace_s=0), rules, read_token(config.grader.token_env))
        return (await stack.enter_async_context(server)).url

    # A trainer waits for its rewards, so it is idle while kernels are timed, and may share their device.
    loop = asyncio.new_event_loop()
    thread = Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def wait_for(work: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, loop)
        try:
            return future.result()
        finally:
            future.cancel()

    try:
        yield KernelReward(wait_for(start()), reward=config.reward, token_env=config.grader.token_env)
    finally:
        wait_for(stack.aclose())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
