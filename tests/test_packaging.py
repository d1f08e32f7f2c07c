import zipfile
from pathlib import Path

from build import ProjectBuilder
from build.__main__ import main as build

ROOT = Path(__file__).parent.parent


def test_a_wheel_holds_the_configs_whether_built_from_the_checkout_or_from_the_sdist(tmp_path):
    build([str(ROOT), "--no-isolation", "--outdir", str(tmp_path / "from-sdist")])
    direct = ProjectBuilder(ROOT).build("wheel", tmp_path / "direct")
    configs = {f"rlkernel/{path.relative_to(ROOT)}" for path in ROOT.glob("conf/**/*.yaml")}
    with zipfile.ZipFile(direct) as first, zipfile.ZipFile(next(tmp_path.glob("from-sdist/*.whl"))) as second:
        assert configs and configs < set(first.namelist()) == set(second.namelist())
