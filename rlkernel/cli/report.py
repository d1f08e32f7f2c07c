"""`rlkernel report`: one HTML file about a run, or about several side by side."""

from pydantic import ConfigDict, Field

from rlkernel.data.views.config import Several
from rlkernel.files import UserPath
from rlkernel.report.html.page import DEFAULT_CODE_MB, REPORT_NAME, write_report
from rlkernel.types import Record


class Config(Record):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    run_dir: Several[UserPath] = Field(min_length=1, description="a run or an evaluation, or several: [a,b]")
    names: Several[str] = Field([], description="what the page calls them; default their folders' names")
    out: UserPath | None = Field(None, description=f"default {REPORT_NAME} in the first run's folder")
    code_mb: float = Field(DEFAULT_CODE_MB, ge=0, le=400, description="of code and feedback, before compression")


def run(config: Config) -> None:
    out = config.out or config.run_dir[0] / REPORT_NAME
    runs = write_report(config.run_dir, out, names=config.names, code_mb=config.code_mb)
    print(f"{out} ({out.stat().st_size / 1e6:.1f} MB)")
    for described in runs:
        left_out = described["left_out"]
        if left_out["attempts"] or left_out["texts"]:
            print(
                f"Of {described['name']}, it counts but does not draw {left_out['attempts']:,} attempts, "
                f"and draws {left_out['texts']:,} without their code."
            )
