"""`make test-fast` runs the files and tests that `fast.txt` lists. These tests keep it current.

The listed tests must download nothing, and take under three minutes together on two cores.
"""

from pathlib import Path

TESTS = Path(__file__).parent
ENTRIES = (TESTS / "fast.txt").read_text("utf-8").split()


def exists(entry):
    file, _, function = entry.partition("::")
    path = TESTS.parent / file
    return path.is_file() and (not function or f"\ndef {function}(" in path.read_text("utf-8"))


def test_every_entry_exists():
    assert [entry for entry in ENTRIES if not exists(entry)] == []


def test_every_folder_of_tests_has_an_entry(pytestconfig):
    folders = {path.parent for path in TESTS.rglob("test_*.py")}
    listed = {(TESTS.parent / entry).parent for entry in ENTRIES}
    assert {folder.name for folder in folders - listed} <= set(pytestconfig.getini("norecursedirs"))
