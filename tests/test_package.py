"""What installing and importing give."""

import ast
import graphlib
import subprocess
import sys
import tomllib

import pytest

import envserver
from tests.support.sources import ROOT, foreign_private_uses, import_graph, modules, sources

# Lowest first. "" is the loose modules. Folders of one layer do not import each other.
WORKER_LAYERS = [
    ("",),
    ("timing",),
    ("runtimes", "inference"),
    ("authoring",),
    ("data", "scoring", "session"),
    ("proxy",),
    ("tools",),
    ("harnesses",),
    ("running",),
    ("process",),
    ("__main__",),
]
# The `verifiers` package has no public way to do these things, which is one reason that its version is pinned.
PRIVATE_IN_VERIFIERS = {"_call_group_reward_func", "_call_individual_reward_func", "_route_child_input", "_teardown"}
# Nor have Python and pytest, for the code that runs tests inside a sandbox.
PRIVATE_IN_SANDBOXES = {"_ncallbacks", "_count", "_nodeid"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def packages_loaded_by(code):
    script = f"import sys; before = set(sys.modules); {code}; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    names = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    return {name for name in names if not name.startswith("_") and name != "cython_runtime"}


def test_a_trainer_loads_only_pyzmq_and_msgspec():
    loaded = packages_loaded_by("from envserver import AsyncClient, Client, RolloutOutput")
    assert loaded - {"typing_extensions"} == {"envserver", "zmq", "msgspec"}


def test_the_broker_and_the_fast_path_load_nothing_heavy():
    assert not packages_loaded_by("import envserver._server.server") & {"aiohttp", "datasets", "numpy"}
    assert not packages_loaded_by("import envserver.workers.__main__") & {"datasets", "numpy", "mcp", "renderers"}


@pytest.mark.parametrize(("folder", "allowed"), [("protocol", ["protocol"]), ("workers", ["protocol", "workers"])])
def test_imports_point_one_way(folder, allowed):
    for path in sources(folder):
        for module in imports(path):
            package, _, rest = module.partition(".")
            assert package != "envserver" or rest.partition(".")[0] in allowed, f"{path} imports {module}"


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(import_graph()).prepare()  # raises CycleError, which lists the cycle


def test_no_folders_import_each_other():
    graph = {}
    for name, imported in import_graph().items():
        for other in imported:
            ours, theirs = name.split(".")[1], other.split(".")[1]
            if ours != theirs:
                graph.setdefault(ours, set()).add(theirs)
    assert "_evaluation" in graph["_cli"]
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_inside_workers_point_to_lower_layers():
    def folder(module):
        _, _, first, *rest = module.split(".")
        return first if rest or first == "__main__" else ""

    rank = {name: index for index, layer in enumerate(WORKER_LAYERS) for name in layer}
    inside = {name for name in modules() if name.startswith("envserver.workers.")}
    assert set(map(folder, inside)) == rank.keys()
    crossing = [(a, b) for a in inside for b in import_graph()[a] & inside if folder(a) != folder(b)]
    assert sorted((a, b) for a, b in crossing if rank[folder(a)] <= rank[folder(b)]) == []


def test_no_module_uses_the_underscored_members_of_another():
    sample = "from a import _b\nclass C:\n def _d(self, e): return self._f, e._d, e._g, e.__doc__"
    assert sorted(foreign_private_uses(ast.parse(sample))) == [(1, "_b"), (3, "_g")]
    uses = [(module, *use) for module, tree in modules().items() for use in foreign_private_uses(tree)]
    assert [use for use in uses if use[2] not in PRIVATE_IN_VERIFIERS | PRIVATE_IN_SANDBOXES] == []


def test_built_in_tasksets_use_the_public_api_alone():
    for path in sources("envserver/tasksets"):
        for module in imports(path):
            assert not module.startswith("envserver.") or module.startswith("envserver.tasksets"), path


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {
        path.parent.relative_to(ROOT)
        for top in ("envserver", "protocol", "workers")
        for path in sources(top)
        if path.parent.name != "drivers"
    }
    names = {
        ".".join(folder.parts if folder.parts[0] == "envserver" else ("envserver", *folder.parts)) for folder in folders
    }
    assert names == set(listed)


def test_every_public_name_loads_and_is_visible_to_type_checkers():
    tree = ast.parse((ROOT / "envserver" / "__init__.py").read_text())
    declared = {alias.asname for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert declared - {None} == set(envserver.__all__)
    assert all(getattr(envserver, name).__name__ == name for name in envserver.__all__)
