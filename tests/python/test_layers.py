"""What may import what; ARCHITECTURE.md says why."""

import ast
from pathlib import Path

import kerasfleet

BELOW = {
    "batches": set(),
    "checkpoint": set(),
    "feed": set(),
    "trainer": {"feed"},
    "supervisor": {"trainer"},
    "program": {"batches"},
    "sources": {"batches", "checkpoint"},
    "cluster": {"supervisor"},
}


def imports_of(folder):
    for path in (Path(kerasfleet.__file__).parent / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)


def test_each_folder_imports_only_those_below_it_and_never_keras():
    for folder, allowed in BELOW.items():
        names = list(imports_of(folder))
        ours = {name[1] for name in names if name[0] == "kerasfleet"} & {
            *BELOW,
            "session",
            "ending",
        }
        assert ours - {folder} == allowed, folder
        assert not any(name[0] == "keras" for name in names), folder
