"""`rlkernel collect`: search for fast kernels, and store every attempt."""

from pydantic import Field

from rlkernel.cli.config import as_typed
from rlkernel.cli.terminal import output, run_with_progress
from rlkernel.collection import CollectConfig, Collected, collect
from rlkernel.collection.estimate import REPLY_TOKENS, estimate
from rlkernel.collection.settings import dotted
from rlkernel.evaluation.run import keeping_metrics
from rlkernel.journal.derived import DATASET_NAME
from rlkernel.report.progress import overview, plain
from rlkernel.search.tasks import Stop
from rlkernel.text import counted, one_line

MAX_PROBLEMS_SHOWN = 50


class Config(CollectConfig):
    dry_run: bool = Field(False, description="true: only show the first prompts, and estimate the cost")


def run(config: Config) -> int:
    show_inherited(config)
    if config.dry_run:
        dry_run(config)
        return 0
    with keeping_metrics(config.run_dir):
        collected = run_with_progress(lambda watch: collect(config, watch=watch))
    console = output()
    console.print(overview(collected.summary, MAX_PROBLEMS_SHOWN))
    for line in what_next(config, collected):
        console.print(plain(line), soft_wrap=True)
    return 0


def show_inherited(config: CollectConfig) -> None:
    if resumption := config.resumption:
        values = dict(dotted(config.model_dump(mode="json", exclude_defaults=True)))
        taken = [f"{key}={one_line(as_typed(values[key]), 60)}" for key in resumption.inherited if key in values]
        if taken := ["problems"] * resumption.keeps_problems + taken:
            print(f"Resuming {config.run_dir} with its own {', '.join(taken)}.", flush=True)


def what_next(config: CollectConfig, collected: Collected, *, takes_only: bool = True) -> list[str]:
    summary, stops = collected.summary, collected.outcome.stops
    rows = counted(summary.attempts, "row")
    lines = [f"Dataset: {config.run_dir / DATASET_NAME} ({rows})"] if summary.attempts else []
    lines += [text[:1].upper() + text[1:] + "." for text in collected.outcome.instructions]
    if stops[Stop.GRADER]:
        when = " once the replies are in" if summary.pending_replies else ""
        without = ", without only=replies" if config.only == "replies" else ""
        lines.append(
            f"To grade,{when} copy {config.run_dir} to a machine that can, and run the same command there{without}."
            + " If that machine cannot reach the model, add only=grades." * takes_only
        )
    if stops[Stop.POLICY]:
        lines.append("For the next replies, run the same command without only=grades, where the policy can be reached.")
    if failed := stops[Stop.GRADER_FAILED]:
        lines.append(
            f"The grader failed on a kernel in {failed:,} of the problems. "
            "Those episodes wait with no reward, and the same command goes on with them."
        )
    if too_long := stops[Stop.TOO_LONG]:
        lines.append(
            f"Prompts for {too_long:,} of the problems leave the model no room to answer, even when shortened. "
            "Those prompts are not scored: with a longer context, the same command asks for them again."
        )
    for key, halted in (
        ("usd", stops[Stop.BUDGET] + stops[Stop.FIRST_ROUNDS]),
        ("problem_usd", stops[Stop.PROBLEM_BUDGET]),
    ):
        if halted:
            lines.append(
                f"budget.{key} stopped {halted:,} of the problems, as it must cover the most that a call can cost: "
                "raise it, or lower policy.max_tokens, to go on."
            )
    return lines


def dry_run(config: CollectConfig) -> None:
    found = estimate(config)
    for purpose, messages in found.first_prompts.items():
        for message in messages:
            print(f"===== first {purpose} prompt: {message['role']} =====\n{plain(message['content'])}\n")
    calls = " and ".join(f"{count:,} {purpose} calls" for purpose, count in found.calls.items())
    search = config.search
    length = f"{search.episodes} episodes of all {search.turns} turns" if search.is_agent else f"{search.rounds} rounds"
    size = f"{counted(found.problems, 'problem')}, {length} from the start"
    print(f"{size}: about {calls}. Nothing was sent or stored.")
    if found.likely_usd is None or found.full_length_usd is None:
        print("The cost is unknown: give policy.input_usd_per_mtok= and policy.output_usd_per_mtok=.")
    else:
        assumed = " and ".join(f"{REPLY_TOKENS[purpose]:,} ({purpose})" for purpose in found.calls)
        print(f"Estimated cost: ${found.likely_usd:,.2f}, if replies take {assumed} tokens, reasoning included.")
        print(f"If every reply runs to policy.max_tokens: ${found.full_length_usd:,.2f}.")
