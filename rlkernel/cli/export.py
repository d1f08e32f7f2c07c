"""`rlkernel export`: make a view of one run or many, for training."""

import sys

from rlkernel.data.views import ExportConfig, export
from rlkernel.text import counted

Config = ExportConfig


def run(config: Config) -> None:
    if config.view == "kernels" and config.verify:
        print("A build with PyTorch's stock headers can take a minute for each kernel.", file=sys.stderr)
    manifest = export(config)
    rows, problems = counted(manifest.rows, "row"), counted(manifest.problems, "problem")
    print(f"{config.folder}: view {manifest.view}, {rows} from {problems}")
    print(f"Tokens in a row: {manifest.tokens}")
    for reason, count in manifest.left_out.items():
        print(f"Left out: {reason} ({count:,})")
    if manifest.template_strips_reasoning:
        print(f"The chat template of {config.tokenizer} strips reasoning. `rlkernel train` keeps it; others may not.")
    if not config.verify:
        print("Not checked with the stock headers: see the column stock_build.")
