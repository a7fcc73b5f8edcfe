"""Imports point one way: between the top-level folders, their sub-packages, and all modules.

Every import counts, also one inside a function or under TYPE_CHECKING.
"""

import ast
from collections import defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.harness.support import FOLDERS, ROOT

# Each folder may import `actors`. Only the command line, which starts the others, may import more.
SHARED, ON_TOP = "actors", "cli"


def imported_names(source, package):
    """Each dotted name that a module imports, as a tuple. It may end in the name of a member."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else ()
            yield from ((*base, *module, alias.name) for alias in node.names)


@cache
def imports():
    """What each module of the package imports. A folder's own module ends in `__init__`."""
    found = {}
    for folder in FOLDERS:
        for path in (ROOT / folder).rglob("*.py"):
            module = ("keepwhile", *path.relative_to(ROOT).with_suffix("").parts)
            found[module] = set(imported_names(path.read_bytes(), module[:-1]))
    return found


def module_of(name, modules):
    candidates = (name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__"))
    return next((each for each in candidates if each in modules), None)


def cycles(modules):
    """For each folder whose parts import each other in a circle, the imports of one such circle.

    A part is a module, or a sub-package as a whole. A cycle among modules always shows as a circle
    in the innermost folder that holds them all.
    """
    graphs = defaultdict(lambda: defaultdict(dict))
    for module, names in modules.items():
        for target in {module_of(name, modules) for name in names} - {None, module}:
            depth = next(at for at, part in enumerate(module) if part != target[at])
            example = f"{'.'.join(module)} imports {'.'.join(target)}"
            graphs[module[:depth]][module[depth]][target[depth]] = example
    found = []
    for graph in graphs.values():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            circle = error.args[1]
            found.append(sorted(graph[circle[at + 1]][part] for at, part in enumerate(circle[:-1])))
    return found


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_what_it_may(folder):
    own = {module: names for module, names in imports().items() if module[1] == folder}
    assert own
    for module, names in own.items():
        # These work in the checkout and fail once installed.
        assert not {name[0] for name in names} & {*FOLDERS, "tests", "bench", "buildtools"}, module
        inside = {name[1] for name in names if name[0] == "keepwhile" and len(name) > 1}
        assert folder == ON_TOP or inside <= {folder, SHARED, "__version__"}, module


def test_no_modules_or_sub_packages_import_each_other_in_a_circle():
    found = cycles(imports())
    assert not found, "\n\n".join(map("\n".join, found))


@pytest.mark.parametrize(
    "back",
    [
        "import keepwhile.store.low.a",
        "from keepwhile.store.low import a",
        "def late():\n    from ..low.a import Thing",
        "if TYPE_CHECKING:\n    from keepwhile.store.low.a import Thing",
        "from keepwhile.store.low import other",  # No cycle of modules, but one of sub-packages.
    ],
)
def test_every_form_of_a_circle_is_seen(back):
    def modules(source_of_b):
        sources = {"low.a": "from ..high import b", "low.other": "", "high.b": source_of_b}
        named = {("keepwhile", "store", *name.split(".")): text for name, text in sources.items()}
        return {name: set(imported_names(text, name[:-1])) for name, text in named.items()}

    assert cycles(modules("import os")) == []
    ((upwards, downwards),) = cycles(modules(back))
    assert upwards.startswith("keepwhile.store.high.b imports keepwhile.store.low.")
    assert downwards == "keepwhile.store.low.a imports keepwhile.store.high.b"
