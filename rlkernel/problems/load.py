"""From a config to its problems."""

from rlkernel.problems.bundled import load_bundled
from rlkernel.problems.config import ProblemsConfig
from rlkernel.problems.files import load_folder
from rlkernel.problems.hub import load_hub
from rlkernel.problems.kernelbench import load_kernelbench
from rlkernel.types import Backend, Problem

_LOADERS = {"folder": load_folder, "hub": load_hub, "kernelbench": load_kernelbench}


def load_problems(config: ProblemsConfig, backend: Backend) -> list[Problem]:
    """At least one problem, with distinct ids, in an order that is the same each time. Raises `UsageError`."""
    problems = load_bundled(config.ids, backend) if config.name == "bundled" else _LOADERS[config.name](config)
    return problems[: config.limit]
