"""Prints, as JSON, what the envserver of this interpreter offers to programs. It runs on both versions."""

import ast
import contextlib
import inspect
import io
import json
import re
import sys
import textwrap
import typing
from importlib.metadata import distribution
from pathlib import Path

import envserver

ENTRY_POINTS = distribution("envserver").entry_points
PACKAGE = Path(envserver.__file__).parent


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("envserver.")


def parameters(function):
    """Returns [name, kind, default] for each. A default that is not a plain value is only said to exist."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, str | int | float | tuple | None) else "optional"

    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception that keeps the built-in constructor
        return []
    return [[parameter.name, parameter.kind.name, default(parameter.default)] for parameter in found]


def members(cls):
    """Returns the public methods, properties, fields and instance attributes that our own classes give `cls`."""
    names = set()
    for base in filter(is_ours, cls.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
        with contextlib.suppress(TypeError, OSError):  # no constructor, or a generated one
            tree = ast.parse(textwrap.dedent(inspect.getsource(vars(base).get("__init__"))))
            stores = (n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
            names |= {node.attr for node in stores if ast.unparse(node.value) == "self"}
    protocols = r"__(a?enter|a?exit|a?iter|a?next|len|getitem|call)__"
    public = {name for name in names if not name.startswith("_") or re.fullmatch(protocols, name)}
    return sorted(public - {"model_config", "model_post_init"})


def classes_in(annotation):
    if inspect.isclass(annotation) and is_ours(annotation) and not typing.get_origin(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def hints(thing):
    with contextlib.suppress(NameError, TypeError):  # a name imported for type checkers alone
        return typing.get_type_hints(thing)
    return {}


def describe(path, thing, found):
    """Adds `thing` and its members. A class that is not exported is named by the way to it, so it may be renamed."""
    if not inspect.isclass(thing):
        found[path] = {"parameters": parameters(thing), "async": inspect.iscoroutinefunction(thing)}
        return
    found[path] = {}
    for name in members(thing):
        member, way = getattr(thing, name, None), f"{path}.{name}"
        if inspect.isroutine(member) and callable(member):  # a cached property passes for a routine
            describe(way, member, found)
        found.setdefault(way, {})
        result = hints(getattr(member, "fget", member)).get("return") or hints(thing).get(name)
        for cls in classes_in(result):
            if cls.__name__ not in envserver.__all__ and cls is not thing and way.count(".") < 4:
                describe(f"{way}>", cls, found)


def names():
    found = {}
    for name in envserver.__all__:
        describe(name, thing := getattr(envserver, name), found)
        if inspect.isclass(thing):
            found[f"{name}()"] = {"parameters": parameters(thing)}
            found |= {f"{name} is a {base.__name__}": {} for base in thing.__mro__ if is_promised(base)}
    # No annotation leads to these three.
    loaded = [vars(module) for name, module in list(sys.modules.items()) if name.startswith("envserver.")]
    for name in ("Session", "Batches", "AsyncBatches"):
        describe(name, next(scope[name] for scope in loaded if is_ours(scope.get(name))), found)
    return found


def is_promised(base):
    return base.__name__ in envserver.__all__ or base.__module__ == "builtins"


def printed_by(*words):
    [script] = ENTRY_POINTS.select(group="console_scripts", name="envserver")
    with contextlib.redirect_stdout(io.StringIO()) as text:
        script.load()(list(words))
    return text.getvalue()


def flags():
    """Yields each command and plugin, alone and with each flag that its help lists."""
    commands = [(name, "--help") for name in re.findall(r"^  (\S+)", printed_by("--help"), re.MULTILINE)]
    plugins = [point for point in ENTRY_POINTS if point.group.startswith("envserver.")]
    yield from (f"{point.group} {point.name}" for point in plugins)
    for words in commands + [("list", name) for name in sorted({point.name for point in plugins})]:
        owner = " ".join(words).removesuffix(" --help")
        yield owner
        for spellings in re.findall(r"^  ((?:-\w, )?--\S+)", printed_by(*words), re.MULTILINE):
            yield from (f"{owner} {flag}" for flag in spellings.split(", "))


def routes():
    """Yields the paths given to aiohttp's routers, and those that the proxy matches by itself."""
    for top in (PACKAGE, PACKAGE / "workers"):  # in a checkout this is a link, which rglob does not follow
        for path in top.rglob("*.py"):
            text = path.read_text()
            for method, route in re.findall(r'(?:web\.|add_)(get|post)\(\s*"(/[^"]*)"', text):
                yield f"{method.upper()} {route}"
            if path.parent.name == "proxy":
                yield from (f"proxy {route}" for route in re.findall(r'"(/[a-z][a-z_/0-9]*)"', text))


if __name__ == "__main__":
    surface = {"names": names(), "flags": sorted(set(flags())), "routes": sorted(set(routes()))}
    files = {getattr(module, "__file__", None) for name, module in sys.modules.items() if name.startswith("envserver")}
    print(json.dumps(surface | {"files": sorted(files - {None})}))
