"""Uses the optional `renderers` package, without its cost in memory and for each token."""

import importlib
import importlib.util
import pkgutil
import sys
from typing import Any

from envserver.workers.inference.ids import pack_ids
from envserver.workers.inference.tokenizer import Tokenizer

_LONG_TEXT = 128
"""Characters. A renderer looks only into the ids of its own markers, which are shorter."""


def module(name: str) -> Any:
    """Import a module of the package. Its `__init__`, which loads the OpenAI SDK, waits until somebody needs it."""
    if "renderers" not in sys.modules and (spec := importlib.util.find_spec("renderers")) and spec.loader:
        package, loader = importlib.util.module_from_spec(spec), spec.loader

        def load_for(attribute: str) -> Any:
            del package.__getattr__
            loader.exec_module(package)
            return getattr(package, attribute)

        package.__getattr__ = load_for  # type: ignore[method-assign]
        sys.modules["renderers"] = package
    return importlib.import_module(f"renderers.{name}")


def create(tokenizer: Tokenizer, config: Any) -> Any:
    """Make the renderer of a configuration. Its ids are for `pack_rendered`."""
    base, name = module("base"), type(config).__name__.removesuffix("Config")
    # `create_renderer` imports all of them, so the module that is named like the class is tried first.
    for found in pkgutil.iter_modules(sys.modules["renderers"].__path__):
        if name.lower().startswith(found.name.replace("_", "")) and (cls := getattr(module(found.name), name, None)):
            return cls(_RunsOfIds(tokenizer), config)
    return base.create_renderer(tokenizer, config)


def pack_rendered(ids: list[int | bytes]) -> bytes:
    """Pack a renderer's ids, among which a long text's are packed already."""
    pieces, start = [], 0
    for at in [at for at, item in enumerate(ids) if type(item) is bytes]:
        pieces += [pack_ids(ids[start:at]), ids[at]]  # type: ignore[arg-type]
        start = at + 1
    return b"".join([*pieces, pack_ids(ids[start:])])  # type: ignore[arg-type,list-item]


class _RunsOfIds:
    """A tokenizer that gives a long text's ids as one item, since a renderer loops over each in Python to append it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.decode = tokenizer.decode
        self.convert_tokens_to_ids = tokenizer.convert_tokens_to_ids
        self.unk_token_id = tokenizer.unk_token_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int] | list[bytes]:
        ids = self._tokenizer.encode(text, add_special_tokens)
        return ids if len(text) < _LONG_TEXT else [pack_ids(ids)]
