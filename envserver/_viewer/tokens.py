"""A page of a branch's tokens, with a map of the whole branch."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import structlog
from huggingface_hub import try_to_load_from_cache
from msgspec import Struct

from envserver._evaluation.saved_run import Metadata, SavedBranch
from envserver.workers.errors import ConfigError
from envserver.workers.inference.tokenizer import Tokenizer

PAGE_TOKENS = 2000
_MAP_CELLS = 400
_CONTEXT = 16
"""The most tokens that are decoded together, in wait for the end of a character."""
_FILES = ("tokenizer.json", "tokenizer_config.json")
_REMEDY = "give --tokenizer a hub id or a folder that has it"

log = structlog.get_logger()


class TokenPage(Struct):
    length: int
    sampled: int
    mean_logprob: float | None
    least_likely: int | None
    """The position of the sampled token with the lowest logprob."""
    map: list[float | None]
    """The branch in equal stretches: the mean logprob of those sampled in each, or None if none was."""
    start: int
    page_tokens: int
    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float]
    texts: list[str] | None


def find_tokenizer(named: str | None, metadata: Metadata) -> Tokenizer | None:
    """Loads the named tokenizer, which may be downloaded, or else the run's own if it is on this machine."""
    if named:
        return Tokenizer(named, _REMEDY)
    endpoint = metadata.server.endpoint
    match metadata.settings:
        case {"inference": {"tokenizer": str(chosen)}}:
            names = [chosen]
        case _:
            names = [endpoint.tokenizer, endpoint.base_model, metadata.model]
    for folder in filter(None, map(_local_folder, filter(None, names))):
        try:
            return Tokenizer(str(folder), _REMEDY)
        except ConfigError as error:
            log.warning("a tokenizer is passed over", reason=str(error))
    return None


def token_page(raw: msgspec.Raw, at: int, tokenizer: Tokenizer | None) -> TokenPage:
    """Returns the page of tokens that holds position `at`."""
    branch = msgspec.json.decode(raw, type=SavedBranch)
    mask, logprobs = np.array(branch.loss_mask, bool), np.array(branch.logprobs)
    sampled = np.flatnonzero(mask)
    cells = max(1, min(_MAP_CELLS, len(mask)))
    stretches = np.bincount(cell := sampled * cells // max(1, len(mask)), minlength=cells).tolist()
    sums = np.bincount(cell, logprobs[sampled], minlength=cells).tolist()
    start = max(0, min(at, len(mask) - 1)) // PAGE_TOKENS * PAGE_TOKENS
    page = slice(start, start + PAGE_TOKENS)
    lead = min(start, _CONTEXT)
    return TokenPage(
        length=len(mask),
        sampled=len(sampled),
        mean_logprob=float(logprobs[sampled].mean()) if len(sampled) else None,
        least_likely=int(sampled[logprobs[sampled].argmin()]) if len(sampled) else None,
        map=[total / count if count else None for total, count in zip(sums, stretches, strict=True)],
        start=start,
        page_tokens=PAGE_TOKENS,
        token_ids=branch.token_ids[page],
        loss_mask=branch.loss_mask[page],
        logprobs=branch.logprobs[page],
        texts=_page_texts(tokenizer, branch.token_ids[start - lead : page.stop + _CONTEXT], lead),
    )


def _local_folder(name: str) -> Path | None:
    try:
        if all((Path(name) / file).is_file() for file in _FILES):
            return Path(name).resolve()
        cached = [try_to_load_from_cache(name, file) for file in _FILES]
    except (OSError, ValueError):  # a served model's name need be neither a path nor a hub id
        return None
    return Path(str(cached[0])).parent if all(isinstance(path, str) for path in cached) else None


def _page_texts(tokenizer: Tokenizer | None, ids: list[int], lead: int) -> list[str] | None:
    return list(_texts(tokenizer, ids))[lead:][:PAGE_TOKENS] if tokenizer else None


def _texts(tokenizer: Tokenizer, ids: list[int]) -> Iterator[str]:
    """Yields what each token adds to the text. A character that spans tokens goes with the last of them.

    Each is decoded after the one before it, since some tokenizers drop a space at the start of a text.
    """
    context = done = 0
    for end in range(1, len(ids) + 1):
        before, text = tokenizer.decode(ids[context:done]), tokenizer.decode(ids[context:end])
        if text.endswith("\ufffd") and end < len(ids) and end - done < _CONTEXT:
            yield ""
            continue
        yield text[len(before) :] if text.startswith(before) else tokenizer.decode(ids[done:end])
        context, done = done, end
