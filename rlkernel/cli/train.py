"""`rlkernel train`: fine-tune a model on views, or train it with GRPO on problems."""

import os

from rlkernel.text import counted
from rlkernel.training.config import TrainConfig

Config = TrainConfig


def run(config: Config) -> None:
    from rlkernel.training.train import train

    stage = train(config).stages[-1]
    if os.environ.get("RANK", "0") != "0":
        return
    steps, rows = counted(stage.steps, "step"), counted(stage.rows, "row")
    print(f"{config.out}: {steps} of {stage.method}, on {rows} ({stage.tokens:,} tokens)")
    if stage.rows_too_long:
        print(f"Left out: {stage.rows_too_long:,} rows that are too long")
    if cut := stage.metrics.get("completions/clipped_ratio"):
        print(f"In the last step, {cut:.0%} of the replies reached grpo.reply_tokens, and were not trained on.")
    if stage.method == "grpo" and config.rollouts_dir.exists():
        print(f"Its rollouts are in {config.rollouts_dir}, for `report`, `export` and `push`.")
    print(f"Sample from it with: policy=transformers policy.model={config.out}")
