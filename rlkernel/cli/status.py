"""`rlkernel status`: how far a run has come. Safe while it is going on."""

from typing import Literal

from pydantic import Field

from rlkernel.cli.terminal import output
from rlkernel.data.journal import read_journal
from rlkernel.data.summary import summarize
from rlkernel.files import UserPath
from rlkernel.report.progress import overview
from rlkernel.types import Record


class Config(Record):
    run_dir: UserPath
    output: Literal["text", "json"] = Field("text", description="json: one object")


def run(config: Config) -> None:
    with read_journal(config.run_dir) as journal:
        summary = summarize(journal)
    if config.output == "json":
        print(summary.model_dump_json())
    else:
        output().print(overview(summary))
