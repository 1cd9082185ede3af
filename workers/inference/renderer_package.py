"""Uses the optional `renderers` package, without its cost in memory and for each token."""

import importlib
import importlib.util
import pkgutil
import sys
from itertools import compress, count
from typing import Any

from envserver.workers.inference.ids import pack_ids
from envserver.workers.inference.tokenizer import Tokenizer

_LONG_TEXT = 128
"""Characters. A renderer looks only into the ids of its own markers, which are shorter."""
_FINDS_MARKERS_BY_ID = "Qwen3"
"""These parsers read all that is between two markers as text. Some others search it token by token."""
_LONG_RUN = 64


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
            renderer = cls(runs := _RunsOfIds(tokenizer), config)
            if name.startswith(_FINDS_MARKERS_BY_ID):
                runs.fold_replies_for(renderer)
            return renderer
    return base.create_renderer(tokenizer, config)


def pack_rendered(ids: list[int | bytes]) -> bytes:
    """Pack a renderer's ids, among which a long text's are packed already."""
    pieces, start = [], 0
    for at in [at for at, item in enumerate(ids) if type(item) is bytes]:
        pieces += [pack_ids(ids[start:at]), ids[at]]  # type: ignore[arg-type]
        start = at + 1
    return b"".join([*pieces, pack_ids(ids[start:])])  # type: ignore[arg-type,list-item]


class _Run(list[int]):
    """Ids that a parser passes over as one."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class _RunsOfIds:
    """A tokenizer that gives and takes a long text's ids as one item, since a renderer loops over each in Python."""

    __call__ = None  # a renderer asks for this at each message, to get offsets

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._markers: set[int | None] = set()
        self.unk_token_id = tokenizer.unk_token_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int] | list[bytes]:
        ids = self._tokenizer.encode(text, add_special_tokens)
        return ids if len(text) < _LONG_TEXT else [pack_ids(ids)]

    def decode(self, ids: list[int | _Run], skip_special_tokens: bool = False) -> str:
        flat: list[Any] = ids
        if _Run in map(type, ids):
            flat = []
            for item in ids:
                flat += item if isinstance(item, _Run) else [item]
        return self._tokenizer.decode(flat, skip_special_tokens)

    def convert_tokens_to_ids(self, token: str) -> int | None:
        self._markers.add(found := self._tokenizer.convert_tokens_to_ids(token))
        return found

    def fold_replies_for(self, renderer: Any) -> None:
        """Have a renderer parse each long run of a reply as one item. By now it has looked up its other markers."""
        if None not in map(self.convert_tokens_to_ids, ("<think>", "</think>")):
            parse = renderer.parse_response
            renderer.parse_response = lambda ids, **options: parse(self._fold(ids), **options)

    def _fold(self, ids: list[int]) -> list[int | _Run]:
        if ids[:1] == [self.convert_tokens_to_ids("<|im_start|>")]:  # a repeated header is read token by token
            return [*ids]
        folded: list[int | _Run] = []
        start = 0
        for end in [*compress(count(), map(self._markers.__contains__, ids)), len(ids)]:
            folded += [ids[start], _Run(ids[start + 1 : end])] if end - start > _LONG_RUN else ids[start:end]
            start = end
        return folded
