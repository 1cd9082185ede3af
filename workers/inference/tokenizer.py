"""A model's tokenizer and chat template, from a folder or from the Hugging Face hub, without `transformers`."""

import ctypes
import json
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import tokenizers

from envserver.workers.errors import ConfigError
from envserver.workers.inference.ids import unpack_ids

if TYPE_CHECKING:
    from jinja2 import Template


def model_file(model: str, file: str, remedy: str) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir() or model.startswith(("/", ".", "~")):
        if not (folder / file).is_file():
            raise ConfigError(f"there is no {file} in {folder}; {remedy}")
        return folder / file
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    try:
        if isinstance(cached := try_to_load_from_cache(model, file), str):
            return Path(cached)
        get_hf_file_metadata(hf_hub_url(model, file), timeout=10)  # fails at once, where a download retries
        return Path(hf_hub_download(model, file))
    except Exception as error:
        raise ConfigError(
            f"{file} of {model} could not be fetched from the Hugging Face hub ({type(error).__name__}); "
            f"check the name and the network; or {remedy}"
        ) from error


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Added(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def vocabulary(model: str, remedy: str) -> dict[int, str]:
    """Return the text of each id that a model's tokenizer has."""
    file = msgspec.json.decode(model_file(model, "tokenizer.json", remedy).read_bytes())
    pieces = file["model"]["vocab"]  # a Unigram model's is a list of texts and scores
    pairs = pieces.items() if isinstance(pieces, dict) else ((piece[0], index) for index, piece in enumerate(pieces))
    return {token_id: text for text, token_id in pairs} | {t["id"]: t["content"] for t in file.get("added_tokens", ())}


class Tokenizer:
    """Its public names are those that `renderers` expects of a tokenizer."""

    def __init__(self, model: str, remedy: str) -> None:
        """`remedy` ends the message when a file is missing."""
        self.name_or_path = model
        self._remedy = remedy
        path = model_file(model, "tokenizer.json", remedy)
        try:
            self._settings = json.loads(model_file(model, "tokenizer_config.json", remedy).read_bytes())
            backend = tokenizers.Tokenizer.from_file(str(path))
            added = msgspec.json.decode(path.read_bytes(), type=_Added).added_tokens
        except ConfigError:
            raise
        except Exception as error:  # tokenizers raises the bare class
            raise ConfigError(f"the tokenizer of {model} cannot be read: {error}") from error
        self.special_texts = {token.id: token.content for token in added if token.special}
        backend = _without_length_rules(backend)
        # tokenizers 1 needs compiling; a trainer's transformers holds that package at an earlier version.
        self._backend = backend.compile() if hasattr(backend, "compile") else backend
        del backend
        _give_back_freed_memory()
        self._encode_marker = lru_cache(maxsize=256)(self._encode)  # a renderer asks for the same few at every turn
        self._named = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := self._settings.get(name))
        }
        self.eos_token: str = self._named.get("eos_token", "")
        self.eos_token_id = self.convert_tokens_to_ids(self.eos_token)
        self.unk_token_id = None  # an unknown marker converts to None, so that <|endoftext|> is never taken for one

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) < 32:
            return list(self._encode_marker(text, add_special_tokens))
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not text.isascii():
            text = text.encode(errors="backslashreplace").decode()  # lone surrogates
        ids: list[int] = self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        return ids

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def convert_tokens_to_ids(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def is_special(self, token_id: int) -> bool:
        return token_id in self.special_texts

    def check_reading(self, engine_ids: bytes, text: str) -> None:
        """Refuse this tokenizer unless it finds `text` in the ids that an engine made of it."""
        if text not in self.decode(unpack_ids(engine_ids)):
            problem = f"{self.name_or_path} is not the tokenizer of the model that the inference server runs"
            raise ConfigError(f"{problem}; {self._remedy}")

    @cached_property
    def chat_template(self) -> str:
        source = self._settings.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        return source or model_file(self.name_or_path, "chat_template.jinja", self._remedy).read_text("utf-8")

    def chat_text(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """`variables` are the template's: tools, add_generation_prompt and any of its own."""
        return self._template.render({"tools": None, **variables, "messages": messages})

    @cached_property
    def _template(self) -> "Template":
        from envserver.workers.inference.jinja_dialect import compile_template  # a renderer needs no Jinja

        return compile_template(self.chat_template, self._named)


def _without_length_rules(backend: Any) -> Any:
    """A tokenizer.json may carry the truncation or padding that it was last used with."""
    if not backend.truncation and not backend.padding:
        return backend
    rules = {"truncation": None, "padding": None}
    return tokenizers.Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | rules))


def _give_back_freed_memory() -> None:
    """Reading a tokenizer takes twice the memory that it keeps, and glibc would hold on to the rest."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
