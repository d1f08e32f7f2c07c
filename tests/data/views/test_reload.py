import datasets

from rlkernel.data.views import ExportConfig, export
from tests.scripted import ScriptedGrader, ScriptedPolicy, search


async def test_a_view_never_loads_the_cached_rows_of_another_with_its_name(tmp_path):
    for name in "ab":
        await search(tmp_path / name, ScriptedPolicy(), ScriptedGrader(), problems=[name], rounds=1)
        export(ExportConfig(run_dir=tmp_path / name, out=tmp_path / "view"))
        rows = datasets.load_dataset(str(tmp_path / "view"), split="train", cache_dir=str(tmp_path / "cache"))
        assert list(rows["problem_id"]) == [name]
