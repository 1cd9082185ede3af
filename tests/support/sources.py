"""Reads the package's modules as syntax trees, for the tests of its structure."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
LINKS = (ROOT / "envserver" / "protocol", ROOT / "envserver" / "workers")


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*.py") if not any(path.is_relative_to(link) for link in LINKS)]


@cache
def modules():
    """Returns each module's tree, by its dotted name. A package's own module ends in `.__init__`."""
    found = {}
    for top in ("envserver", "protocol", "workers"):
        for path in sources(top):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            found[name if top == "envserver" else f"envserver.{name}"] = ast.parse(path.read_text())
    return found


@cache
def import_graph():
    """Returns the modules of ours that each imports, under TYPE_CHECKING and inside functions too."""

    def resolve(*names):
        return next((full for name in names for full in (name, f"{name}.__init__") if full in modules()), None)

    def imported(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (resolve(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (resolve(f"{node.module}.{alias.name}", node.module) for alias in node.names)

    return {name: set(imported(tree)) - {None, name} for name, tree in modules().items()}


def foreign_private_uses(tree):
    """Yields (line, name) for each underscored name that a module imports, or uses on an object and does not define.

    Types are not inferred, so a name that the module also defines for itself is let through. So is anything on
    `self`, `cls` or `super()`: a subclass may use what it inherits.
    """
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    inherited = {node for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")}
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.attr for node in inherited if isinstance(node.ctx, ast.Store)}
    own |= {"_asdict", "_fields", "_replace", "_exit"}  # public in the standard library
    used = [(node.lineno, node.attr) for node in attributes if node not in inherited and node.attr not in own]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            used += [(node.lineno, a.name) for a in node.names if f"{node.module}.{a.name}" not in modules()]
    yield from ((line, name) for line, name in used if name.startswith("_") and not name.endswith("__"))
