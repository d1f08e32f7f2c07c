"""`rlkernel exclude`: leave an attempt, its copies and their descendants out of the dataset and the search."""

from pydantic import Field

from rlkernel.data.dataset import write_dataset
from rlkernel.errors import UsageError
from rlkernel.evaluation.run import keeping_metrics
from rlkernel.files import UserPath
from rlkernel.journal.writer import write_journal
from rlkernel.text import counted
from rlkernel.types import Record


class Config(Record):
    run_dir: UserPath
    id: str = Field(description="of the attempt, or of an episode")
    undo: bool = Field(False, description="true: take them back")


def run(config: Config) -> None:
    with keeping_metrics(config.run_dir), write_journal(config.run_dir) as journal:
        if "kernels" in journal.info().fixed:
            raise UsageError(f"{config.run_dir} scores the files in kernels=: remove the file, and evaluate again")
        if episode := journal.find_episode(config.id):
            count = journal.exclude_episode(episode, not config.undo)
        else:
            attempt = journal.find(config.id)
            count = journal.restore(attempt) if config.undo else journal.exclude(attempt.id)
        journal.database.commit()
        rows = write_dataset(journal, config.run_dir)
    done = "Restored" if config.undo else "Excluded"
    print(f"{done} {count:,} of the attempts. The dataset has {counted(rows, 'row')}.")
