"""A collection run: problems, a policy and a grader, joined to the search."""

from rlkernel.collection.config import CollectConfig
from rlkernel.collection.run import Collected, collect

__all__ = ["CollectConfig", "Collected", "collect"]
