"""Kernels are compiled again exactly when something that they are made from has changed."""

import errno
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

import atlasweave
from atlasweave.runtime import kernel_cache

_KERNELS = "from atlasweave.runtime.kernels import inlined, kernel\n"
_MODULES = {
    "constant": "NUMBER = 1",
    "attribute": "NUMBER = 1",
    "table": "import numpy as np\nTABLE = np.zeros(2000, int)\nTABLE[1000] = 1",
    "deep": "NUMBER = 1",
    "small": _KERNELS + "from toy.deep import NUMBER\n@inlined\ndef small(): return NUMBER * 1",
    "called": _KERNELS + "@kernel\ndef called(): return 1",
    "emitting": "def emit(context, builder, signature, _): return context.get_constant("
    "signature.return_type, 1)",
    "vector": "import numba.extending\nfrom toy.emitting import emit\n"
    "@numba.extending.intrinsic\ndef vector(_): return numba.int64(), emit",
    "unrelated": "OTHER = 1",
    "main": _KERNELS
    + """
from toy import attribute
from toy.called import called
from toy.constant import NUMBER
from toy.small import small
from toy.table import TABLE
from toy.unrelated import OTHER
from toy.vector import vector

@kernel
def total():
    return NUMBER + attribute.NUMBER + TABLE[1000] + small() + called() + below()

@inlined
def below():
    return vector()
""",
}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """A package whose kernel adds six ones, each of which comes from another module."""
    folder = tmp_path / "toy"
    folder.mkdir()
    for name, text in _MODULES.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    yield folder
    forget_toy()


def forget_toy():
    kernel_cache._source_hash.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


def run_toy():
    """The sum, and whether its kernel came from the cache, as a new process would find them."""
    forget_toy()
    total = importlib.import_module("toy.main").total
    return total(), bool(total.stats.cache_hits)


def raise_last_one(path):
    path.write_text("2".join(path.read_text().rsplit("1", 1)))


def test_a_change_to_anything_compiled_in_takes_effect(toy):
    assert run_toy() == (6, False)
    changes = ["constant", "attribute", "table", "deep", "called", "emitting"]
    for expected, name in enumerate(changes, start=7):
        raise_last_one(toy / f"{name}.py")
        assert run_toy() == (expected, False), name


def test_a_change_to_an_unrelated_module_keeps_the_cache(toy):
    run_toy()
    raise_last_one(toy / "unrelated.py")
    assert run_toy() == (6, True)


def test_an_upgrade_during_a_run_leaves_no_old_code_for_the_next(toy):
    total = importlib.import_module("toy.main").total
    raise_last_one(toy / "emitting.py")
    assert total() == 6
    assert run_toy() == (7, False)


def test_bounds_checking_does_not_share_code_with_ordinary_runs(toy, monkeypatch):
    run_toy()
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", int(not numba.config.BOUNDSCHECK))
    assert run_toy() == (6, False)


@pytest.mark.skipif(sys.platform != "linux", reason="names the user's cache folder as Linux does")
def test_kernels_run_with_no_writable_cache_folder(toy, monkeypatch):
    # A file in each folder's place stops root too, which permissions do not.
    (toy / "__pycache__").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(toy / "__pycache__"))
    assert [run_toy(), run_toy()] == [(6, False)] * 2


def test_kernels_run_when_the_disk_is_full(toy, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "save", fail)
    assert run_toy() == (6, False)


_PRINT_KEYS = """
import importlib, pathlib, atlasweave
root = pathlib.Path(atlasweave.__file__).parent
for path in sorted(root.rglob("*.py")):
    if "@kernel" in path.read_text(encoding="utf-8"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for value in list(vars(importlib.import_module(name)).values()):
            if hasattr(value, "py_func") and hasattr(value._cache, "sources"):
                print(value.__module__, value.__name__, value._cache.sources)
"""


def test_the_real_kernels_follow_simd_and_are_otherwise_the_same_in_every_process(tmp_path):
    def keys(hash_seed):
        settings = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONHASHSEED": hash_seed}
        output = subprocess.check_output([sys.executable, "-c", _PRINT_KEYS], env=settings)
        return {tuple(line.split()) for line in output.decode().splitlines()}

    source, ignored = Path(atlasweave.__file__).parent, shutil.ignore_patterns("__pycache__")
    copy = shutil.copytree(source, tmp_path / "atlasweave", ignore=ignored)
    before = keys("1")
    with (copy / "runtime" / "simd.py").open("a") as file:
        file.write("# another release\n")
    changed = {module for module, _, _ in keys("2") - before}
    texts = {
        ".".join(path.relative_to(tmp_path).with_suffix("").parts): path.read_text("utf-8")
        for path in copy.rglob("*.py")
    }
    users = {name for name, text in texts.items() if "runtime.simd import" in text}
    assert users
    assert changed == users
