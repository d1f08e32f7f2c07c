"""`rlkernel import`: grade other people's kernels into a run."""

from collections import Counter
from collections.abc import Iterator

from rlkernel.cli.terminal import output, run_with_progress
from rlkernel.errors import UsageError
from rlkernel.evaluation.run import keeping_metrics
from rlkernel.grading.languages import LANGUAGES
from rlkernel.importing.audit import CLAIM_MARGIN, EXCLUDED, Audit
from rlkernel.importing.config import ImportConfig
from rlkernel.importing.run import Imported, import_kernels
from rlkernel.importing.store import Account
from rlkernel.journal.derived import DATASET_NAME
from rlkernel.report.progress import overview, plain
from rlkernel.text import counted
from rlkernel.types import Status

MAX_PROBLEMS_SHOWN = 50

Config = ImportConfig


def run(config: Config) -> None:
    with keeping_metrics(config.run_dir):
        imported = run_with_progress(lambda watch: import_kernels(config, watch))
    account, summary, console = imported.account, imported.summary, output()
    if summary.attempts:
        console.print(overview(summary, MAX_PROBLEMS_SHOWN))
        console.print(
            plain(f"Dataset: {config.run_dir / DATASET_NAME} ({counted(summary.attempts, 'row')})\n"), soft_wrap=True
        )
    for line in _account_lines(imported, account) if account else ():
        console.print(plain(line), soft_wrap=True)
    if account and not account.added + account.known:
        raise UsageError(f"no row could be imported: {_counted(account.skipped)}")
    for line in _audit_lines(imported.audit):
        console.print(plain(line), soft_wrap=True)


def _account_lines(imported: Imported, account: Account) -> Iterator[str]:
    if columns := imported.columns:
        found = (f"{what} from {' or '.join(map(repr, names))}" for what, names in columns.items() if names)
        missing = ", ".join(f"{what}_column=" for what, names in columns.items() if not names)
        yield f"Columns: {', '.join(found)}." + f" None was found for {missing}." * bool(missing)
    known = f"{account.known:,} already in the run, " if account.known else ""
    skipped = account.skipped.total()
    yield f"Rows read: {account.rows:,}, of which {account.added:,} imported, {known}{skipped:,} skipped."
    for reason, count in account.skipped.most_common():
        yield f"  {count:>6,}  {reason}"
    if account.skipped_file:
        yield f"Each skipped row is listed in {account.skipped_file}"
    for backend in sorted(account.other_backends & LANGUAGES.keys()):
        yield f"For the {backend} kernels, run the same command with backend={backend} and another run_dir."
    for rule, count in account.other_rules.most_common():
        ours = str(getattr(imported.summary.run.rules, name := rule.partition("=")[0])).lower()
        yield f"Kernels that were written for {rule}, but are held to grader.{name}={ours}: {count:,}."
    if count := account.unclear_claims:
        yield f"Claimed speedups left out as unclear, such as {account.first_unclear_claim!r}: {count:,}."
    if count := imported.audit.judged + imported.audit.unjudged.total() - account.added - account.known:
        yield f"Kernels that stay in the run from other sources, or from rows that were not read this time: {count:,}."


def _audit_lines(audit: Audit) -> Iterator[str]:
    if audit.unjudged:
        can_go_on = audit.unjudged.keys() - {Status.BAD_PROBLEM, EXCLUDED}
        advice = " `rlkernel import` with this run_dir grades those that wait, or that the grader failed on."
        yield f"Not judged: {_counted(audit.unjudged)}.{advice if can_go_on else ''}"
    if not audit.judged:
        return
    rest = f" The rest: {_counted(audit.failures)}." if audit.failures else ""
    yield (
        f"{audit.hold_up:,} of {audit.judged:,} kernels hold up ({audit.hold_up / audit.judged:.0%}), "
        f"and {audit.faster:,} of those are clearly faster than the baseline.{rest}"
    )
    if audit.claims:
        yield (
            f"Of {audit.claims:,} claimed speedups, {audit.claims_met:,} are met to within {CLAIM_MARGIN:.0%}, "
            f"{audit.claims_missed:,} are too high, and {audit.claims_failed:,} are for kernels that do not hold up."
        )
    if audit.claimed_faster:
        truly = audit.claimed_and_faster
        yield f"Of {audit.claimed_faster:,} that claim to be faster, {truly:,} hold up and clearly are."
    if means := audit.mean_speedups:
        yield "Where a kernel holds up, it claims {:.2f}x and measures {:.2f}x (geometric means).".format(*means)


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
