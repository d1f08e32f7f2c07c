import os

from rlkernel.grading.build.cache import BuildCache
from rlkernel.grading.build.types import Build


def test_a_build_comes_back_whole(tmp_path):
    builds = {"good": Build(b"\n\x00\n", fast=True, notes=("a\nb",)), "bad": Build(None, "error:\n\u2603")}
    for key, build in builds.items():
        BuildCache(tmp_path, 1e6).put(key, build)
    assert {key: BuildCache(tmp_path, 1e6).get(key) for key in builds} == builds


def test_a_damaged_entry_is_a_miss(tmp_path):
    cache = BuildCache(tmp_path, 1e6)
    cache.put("key", Build(b"library"))
    whole = (tmp_path / "key").read_bytes()
    for length in range(len(whole)):
        (tmp_path / "key").write_bytes(whole[:length])
        assert cache.get("key") is None


def test_the_least_recently_used_go_first(tmp_path):
    cache = BuildCache(tmp_path, 45_000)
    (tmp_path / "left-by-a-kill.partial").touch()
    os.utime(tmp_path / "left-by-a-kill.partial", (0, 0))
    for age, key in enumerate("abc", 1):
        cache.put(key, Build(bytes(10_000)))
        os.utime(tmp_path / key, (age, age))
    assert cache.get("a")
    for key in "de":
        cache.put(key, Build(bytes(10_000)))
    assert {path.name for path in tmp_path.iterdir()} == set("acde")
