"""Publishes runs, views and checkpoints on the Hugging Face Hub."""

from rlkernel.data.hub.config import PushConfig
from rlkernel.data.hub.push import Pushed, push

__all__ = ["PushConfig", "Pushed", "push"]
