"""The cache's folder: damage, lack of room, other users, other processes, and `tenjit cache`."""

import errno
import json
import os
import signal
import stat
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tenjit
from tenjit.cli import main
from tenjit.compiler.cache import store
from tenjit.compiler.cache.store import ENTRY, Store
from tests.support.cache_tools import (
    LARGE,
    WEIGHTS,
    assert_multiplies,
    dense,
    hits,
    output_of,
    python,
    saved,
)

pytestmark = pytest.mark.filterwarnings("error:tenjit cannot cache")


def name(number):
    return f"{number:064x}{ENTRY}"


def flipped(content, place):
    changed = bytearray(content)
    changed[place] ^= 1
    return changed


def assert_one_warning(reason, path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert [hits(path), hits(path), hits(dense())] == [False] * 3
    (warning,) = caught
    assert warning.category is RuntimeWarning and reason in str(warning.message)


# Damage


@pytest.mark.parametrize("weights", [WEIGHTS, LARGE], ids=["read", "mapped"])
def test_damaged_files_are_rebuilt(cache_folder, tmp_path, weights):
    path = saved(tmp_path / "m.onnx", weights, external=True)
    assert not hits(path, weights)
    entry, manifest = sorted(cache_folder.iterdir(), key=lambda file: file.suffix)
    for file in entry, manifest:
        whole = file.read_bytes()
        places = len(whole) // 2, -30
        for content in b"", whole[:-1], *(flipped(whole, place) for place in places):
            file.write_bytes(content)
            assert hits(path, weights) == (file == manifest)
            assert hits(path, weights) and Store().get(file.name) is not None


def test_no_damage_goes_unseen(cache_folder):
    cache, value = Store(), {"code": b"\x90" * 70, "sizes": (1, "batch")}
    cache.put(name(0), value)
    assert cache.get(name(0)) == value
    whole = (file := cache_folder / name(0)).read_bytes()
    for place in range(len(whole)):
        for content in flipped(whole, place), whole[:place], whole + bytes(place + 1):
            file.write_bytes(content)
            assert cache.get(name(0)) is None
    file.write_bytes(whole)
    file.rename(cache_folder / name(1))
    assert cache.get(name(1)) is None


# A folder that is no good


def test_a_folder_that_cannot_be_made(tmp_path, monkeypatch):
    path = saved(tmp_path / "m.onnx")
    monkeypatch.setenv("TENJIT_CACHE_DIR", str(path / "cache"))
    assert_one_warning("Not a directory", path)


def test_a_read_only_folder_still_serves(cache_folder, tmp_path, monkeypatch):
    def refusing(function):
        def call(path, *args, **kwargs):
            if isinstance(path, int) or Path(path).parent == cache_folder:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return function(path, *args, **kwargs)

        return call

    assert not hits(saved(tmp_path / "a.onnx", -WEIGHTS), -WEIGHTS)
    # Permissions do not stop root. Only files that are created go through `os.open`.
    for function in "open", "utime", "unlink":
        monkeypatch.setattr(os, function, refusing(getattr(os, function)))
    assert hits(saved(tmp_path / "b.onnx", -WEIGHTS), -WEIGHTS)
    assert_one_warning("Read-only file system", saved(tmp_path / "m.onnx"))
    monkeypatch.undo()


FULL = """
import resource, sys, numpy, tenjit
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
for size in 1, 2:
    print(tenjit.compile(sys.argv[1], dims={"batch": size})(numpy.ones((size, 16), "f")).shape)
"""


def test_a_full_folder(cache_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    process = python(FULL, saved(tmp_path / "m.onnx"))
    out, err = process.communicate()
    assert (process.returncode, out) == (0, "(1, 8)\n(2, 8)\n")
    assert err.count("tenjit cannot cache") == 1 and "File too large" in err
    assert {file.suffix for file in cache_folder.iterdir()} <= {store.MANIFEST}


LAYERS = """
import resource, sys, numpy as np, tenjit
from tenjit.compiler.cache import is_cached
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
x, *weights = (np.random.default_rng(n).random((n, 1001), "f") for n in (2, 5003, 17, 3001, 1500))
for _ in range(2):
    model = tenjit.compile(lambda x: [x @ w.T for w in weights], x)
    print(is_cached(model), all(np.allclose(y, x @ w.T) for y, w in zip(model(x), weights)))
"""


@pytest.mark.parametrize("room", [1 << 30, 25 << 20], ids=["fitting", "filling the disk"])
def test_weights_that_are_written_in_several_pieces(room, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    out, err = python(LAYERS, str(room)).communicate()
    fits = room == 1 << 30
    assert out == f"False True\n{fits} True\n" and ("File too large" in err) != fits


def test_a_model_over_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 2000)
    assert_one_warning("limit", saved(tmp_path / "m.onnx"))


@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770])
def test_a_folder_that_others_can_write_is_not_used(cache_folder, tmp_path, mode):
    path = saved(tmp_path / "m.onnx")
    assert not hits(path)
    cache_folder.chmod(mode)
    before = Store().files()
    assert_one_warning("other users", path)
    assert Store().files() == before


def test_an_entry_that_others_can_write_is_rebuilt(cache_folder):
    assert not hits(dense())
    next(cache_folder.iterdir()).chmod(0o666)
    assert [hits(dense()), hits(dense())] == [False, True]


def test_what_another_user_owns_is_not_trusted():
    def owned_by(user):
        return os.stat_result((0o40700, 0, 0, 1, user, 0, 0, 0, 0, 0))

    assert store._is_private(owned_by(os.geteuid()))
    assert not store._is_private(owned_by(os.geteuid() + 1))


def test_the_default_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.delenv("TENJIT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert not hits(dense())
    folder = tmp_path / "tenjit"
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())] == [0o700, 0o600]


# Others at work

RACER = """
import sys, numpy, tenjit, tenjit.compiler.pipeline, tenjit.frontends.onnx, zlib
print(flush=True)
sys.stdin.read()
print(zlib.crc32(tenjit.compile(sys.argv[1])(numpy.ones((2, 16), "f"))))
"""


def test_racing_processes_all_succeed(tmp_path, monkeypatch):
    monkeypatch.setenv("TENJIT_CACHE_DIR", str(folder := tmp_path / "new" / "cache"))
    path = saved(tmp_path / "m.onnx", LARGE)
    gate, start = os.pipe()
    racers = [python(RACER, path, stdin=gate) for _ in "abc"]
    for racer in racers:
        racer.stdout.readline()
    os.close(gate)
    os.close(start)
    assert len({output_of(racer) for racer in racers}) == 1
    assert sorted(file.suffix for file in folder.iterdir()) == [ENTRY, store.MANIFEST]
    assert hits(path, LARGE)


def test_writers_readers_and_cleaners_at_once(monkeypatch):
    monkeypatch.setattr(store, "MAX_FILES", 3)

    def work(turn):
        cache, number = Store(), turn % 5
        cache.put(name(number), bytes([number]) * 9000)
        assert cache.get(name(number)) in (None, bytes([number]) * 9000)
        if turn % 7 == 0:
            cache.clear()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(400)))


@pytest.mark.parametrize("when", ["early", "cleared", "late", "abandoned"])
def test_an_array_can_be_written_ahead_of_the_rest(cache_folder, when):
    cache, head = Store(), np.random.default_rng(0).integers(0, 256, 3 << 20, np.uint8)
    pieces, stored = np.split(head, [5, 1 << 20]), head
    with cache.create(name(0)) as draft:
        if when != "late":
            stored = draft.begin(head.size, pieces)
            assert [file.stat().st_size for file in cache_folder.iterdir()] == [head.size]
            assert draft.begin(head.size, pieces) is None
        if when == "cleared":
            cache.clear()
        if when != "abandoned":
            draft.finish([b"code", stored])
    assert draft.begin(head.size, pieces) is None
    assert np.array_equal(stored, head)
    assert os.listdir(cache_folder) == [name(0)] * (when != "abandoned")
    if when != "abandoned":
        code, array = cache.get(name(0))
        assert code == b"code" and np.array_equal(array, head)


KILLED = """
import resource, signal, sys
from tenjit.compiler.cache.store import Store
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
Store().put(sys.argv[1], bytes(10000))
"""


def test_what_a_killed_writer_left_is_removed_in_time(cache_folder):
    (writer := python(KILLED, name(0))).communicate()
    assert writer.returncode == -signal.SIGXFSZ
    (leftover,), cache = cache_folder.iterdir(), Store()
    assert cache.get(name(0)) is None
    cache.put(name(1), 1)
    assert leftover.exists()  # For all that anyone knows, it is still being written.
    os.utime(leftover, (time.time() - store.ABANDONED_SECONDS - 1,) * 2)
    cache.put(name(2), 2)
    assert not leftover.exists()


# Eviction


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 35_000), ("MAX_FILES", 3)])
def test_the_least_recently_used_goes_first(cache_folder, monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    (cache_folder / "notes.txt").write_bytes(bytes(50_000))
    cache = Store()
    for number in range(5):
        cache.put(name(number), bytes(10_000))
        assert cache.get(name(0))
    assert sorted(os.listdir(cache_folder)) == [name(0), name(3), name(4), "notes.txt"]


def test_a_model_in_use_survives_eviction_and_clearing(tenjit_command, monkeypatch):
    monkeypatch.setattr(store, "MAX_FILES", 1)
    models = [[tenjit.compile(dense(w)) for _ in range(2)][1] for w in (LARGE, -LARGE)]
    assert json.loads(tenjit_command("cache", "clear", "--json"))["entries"] == 1
    for model, weights in zip(models, (LARGE, -LARGE)):
        assert_multiplies(model, weights)
        assert "tj.matmul" in model.ir("imported")


# The command


@pytest.fixture
def tenjit_command(capsys):
    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        assert stop.value.code == status
        return "".join(capsys.readouterr())

    return call


def test_info_and_clear_see_only_what_the_cache_wrote(tenjit_command, cache_folder):
    assert not hits(saved(cache_folder / "m.onnx"))
    size = sum(file.stat().st_size for file in cache_folder.glob("*.tenjit-*"))
    for other in "0" * 64, "mine" + ENTRY:
        (cache_folder / other).write_text("mine")
    (cache_folder / name(0)).mkdir()
    figures = {"folder": str(cache_folder), "entries": 1, "bytes": size}
    limit = {"limit_bytes": store.MAX_BYTES}
    assert json.loads(tenjit_command("cache", "info", "--json")) == figures | limit
    assert "entries  1" in tenjit_command("cache", "info")
    assert json.loads(tenjit_command("cache", "clear", "--json")) == figures
    assert set(os.listdir(cache_folder)) == {"m.onnx", "0" * 64, "mine" + ENTRY, name(0)}
    assert "Removed 0 entries" in tenjit_command("cache", "clear")


@pytest.mark.parametrize("action", ["info", "clear"])
def test_the_command_without_a_folder(tenjit_command, tmp_path, monkeypatch, action):
    monkeypatch.setenv("TENJIT_CACHE_DIR", str(folder := tmp_path / "cache"))
    assert json.loads(tenjit_command("cache", action, "--json"))["bytes"] == 0
    assert not folder.exists()
    folder.touch()
    assert "Not a directory" in tenjit_command("cache", action, status=1)


def test_bench_says_whether_it_compiled(tenjit_command, tmp_path):
    bench = "bench", saved(tmp_path / "m.onnx"), "--seconds=0"
    assert json.loads(tenjit_command(*bench, "--json"))["cache_hit"] is False
    assert json.loads(tenjit_command(*bench, "--json"))["cache_hit"] is True
    assert "from the cache" in tenjit_command(*bench)
    assert "from the cache" not in tenjit_command(*bench, "--no-cache")
