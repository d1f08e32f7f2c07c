"""`rlkernel doctor`: ends with status 1 if anything failed."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Literal

from pydantic import Field

from rlkernel.grading.config import GraderConfig
from rlkernel.grading.doctor import Check, examine
from rlkernel.policy import PolicyConfig
from rlkernel.policy.doctor import examine_policy
from rlkernel.text import printable
from rlkernel.types import Backend, Record


class Config(Record):
    backend: Backend | None = Field(None, description="what must work; default all that this machine has a device for")
    output: Literal["text", "json"] = "text"
    grader: GraderConfig = GraderConfig()
    policy: PolicyConfig = PolicyConfig()


def run(config: Config) -> int:
    return asyncio.run(_report(config))


async def _report(config: Config) -> int:
    checks = []
    async for check in _checks(config):
        checks.append(check)
        if config.output == "text":
            remedy = f"\n{'':<18}to mend: {check.remedy}" if check.remedy else ""
            print(printable(f"{check.state:<9}{check.name:<9}{check.found}{remedy}"), flush=True)
    if config.output == "json":
        print(json.dumps({"checks": [asdict(check) for check in checks]}))
    return int(any(check.state == "failed" for check in checks))


async def _checks(config: Config) -> AsyncIterator[Check]:
    for checks in (examine(config.grader, config.backend), examine_policy(config.policy)):
        async for check in checks:
            yield check
