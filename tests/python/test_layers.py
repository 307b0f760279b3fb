"""What may import what, and where private APIs may be used. ARCHITECTURE.md says why."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kerasfleet

ROOT = Path(kerasfleet.__file__).parent
MODULES = {path.relative_to(ROOT).as_posix(): path for path in sorted(ROOT.rglob("*.py"))}

# A folder imports only those on later lines.
LAYERS = [
    {"bridge"},
    {"ending"},
    {"jobs"},
    {"resuming"},
    {"engine"},
    {"hosts"},
    {"cluster", "launcher"},
    {"supervisor"},
    {"far"},
    {"trainer"},
    {"backends"},
    {"program"},
    {"sources"},
    {"batches", "feed", "checkpoint"},
    {"wire", "system"},
    {"r_protocol"},
    {"arrays", "__init__"},
]
LIBRARIES = {
    "tensorflow": ("backends/tensorflow/", "sources/tf_data/"),
    "jax": ("backends/jax/",),
    "keras": (),  # It is reached through the model, which may be of Keras 2 or 3.
    "tf_keras": (),
}
PRIVATE = ("program/keras_private.py", "backends/tensorflow/private.py", "backends/jax/private.py")


def nodes(module):
    return ast.walk(ast.parse(MODULES[module].read_text()))


def imports(module):
    for node in nodes(module):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def layer(name):
    (number,) = (i for i, names in enumerate(LAYERS) if name in names)
    return number


def test_imports_go_down_the_layers():
    for module in MODULES:
        own = module.removesuffix(".py").split("/")[0]
        for other in {name[1] for name in imports(module) if name[0] == "kerasfleet"} - {own}:
            assert layer(other) > layer(own), f"{module} imports {other}"


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_is_imported_only_in_its_own_folders(library):
    folders = LIBRARIES[library]
    for module in MODULES:
        for name in () if module.startswith(folders) else imports(module):
            assert name[0] != library, module
            assert not "/".join([*name[1:], ""]).startswith(folders), module


def private_names(module):
    """Attributes of other objects, and whole strings, that begin with an underscore."""
    every = list(nodes(module))
    in_text = {
        id(part) for node in every if isinstance(node, ast.JoinedStr) for part in node.values
    }
    for node in every:
        name = None
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            name = node.attr
        if isinstance(node, ast.Constant) and id(node) not in in_text:
            name = str(node.value)
        if name and re.fullmatch(r"_[a-z]\w+", name):
            yield name


def test_private_apis_are_used_in_their_own_modules_only():
    documented = {"_exit", "_current_frames"}  # of Python itself
    for module in MODULES.keys() - PRIVATE:
        assert set(private_names(module)) <= documented, module
        assert not any(name[1:2] in (["python"], ["_src"]) for name in imports(module)), module


def test_the_core_and_its_policies_need_no_backend():
    tests = Path(__file__).parent
    policies = ["supervisor/test_policies", "supervisor/test_diagnosis", "ending/test_states"]
    policies += ["cluster/test_membership", "sources/test_cursor", "feed/test_store"]
    policies += ["engine/test_policies", "ending/test_any_order", "supervisor/test_ladder"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({list(LIBRARIES)}));"
        "import pytest, kerasfleet.bridge.api; sys.exit(pytest.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-B", "-c", code, *(f"{tests / name}.py" for name in policies)]
    command += ["-k", "not real_processes and not each_step and not AnyOrder"]  # the slowest
    run = subprocess.run(command, cwd=ROOT.parent, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stdout + run.stderr
