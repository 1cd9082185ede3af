"""A stand-in for the chat, token-in and scoring routes of vLLM or SGLang, with a tokenizer in a folder.

    with TokenEngine(write_tokenizer(folder), lambda prompt: "Hello.") as engine:
        ...  # talk to engine.url, then look at engine.calls

The tokenizer has a token for each byte and one for "he", so a reply can be sampled in a way that no encoder gives.
"""

import base64
import inspect
import io
import json
import zlib
from dataclasses import dataclass

import numpy as np
from aiohttp import web
from jinja2 import TemplateError

from envserver.workers.inference.template import Template
from envserver.workers.inference.tokenizer import Tokenizer
from tests.support.engine import Call, Fail, StandIn, _error, vllm_refusal

BASE, ADAPTER = "base", "adapter"
SCALE_OUT = "/inference/v1/generate"
MARKERS = (
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>"),
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
)
CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DROPS_THINKING = CHATML.replace("m.content | trim", "m.content.split('</think>')[-1] | trim")
SGLANG_SAMPLING = {
    *("max_new_tokens", "min_new_tokens", "stop", "stop_token_ids", "temperature", "top_p", "top_k", "min_p", "n"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "ignore_eos", "json_schema", "sampling_seed"),
    "logit_bias",
}
ROUTER_DROPS = ("return_token_ids", "cache_salt", "return_routed_experts", "return_sampling_mask")


def write_tokenizer(folder, template=CHATML, markers=MARKERS):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte if byte in printable else 256 + others.index(byte)): byte for byte in range(256)} | {"he": 256}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [{"id": 257 + i, "content": m, "special": "|" in m, **flags} for i, m in enumerate(markers)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": vocab, "merges": [["h", "e"]]}
    tokenizer = {"version": "1.0", "added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": template}))
    return folder


def logprob(ids, position, temperature=1):
    """A token's logprob, which depends on the 64 ids before it, and is exact as a float32."""
    return (
        -(zlib.crc32(bytes(i % 256 for i in ids[max(0, position - 64) : position + 1])) % 4096 + 1) / 1024 * temperature
    )


def likeliest(token, its_logprob, count):
    """The logprobs and ids of a position's `count` likeliest tokens, of which the sampled one is the first."""
    return [(its_logprob, token), *((-9.0 - rank, token + 1 + rank) for rank in range(count - 1))]


def kept(token):
    """The ids that the sampler could have drawn in place of this one."""
    return [*range(token, token + 1 + token % 3)]


def routing(ids, layers):
    """Each token's experts, but for the last token's."""
    rows = np.arange(len(ids) - 1) * 7 + np.array(ids[:-1])
    return (rows[:, None, None] + np.arange(layers * 2).reshape(layers, 2)).astype(np.uint8)


@dataclass
class Sample:
    """A reply, as text or as ids. The end token is added. `edit` changes the response in place."""

    reply: str | list[int]
    finish_reason: str = "stop"
    edit: object = None


class TokenEngine(StandIn):
    """`script(prompt_text)`, plain or async, returns a `Sample`, its reply, or a `Fail`."""

    scale_out = False
    """It has vLLM's --enable-scale-out and --return-sampling-mask."""
    routed = False
    """It is SGLang, as seen through its router."""
    has_chat = True
    """SGLang has no chat route with --skip-tokenizer-init."""
    has_tool_parser = True
    obeys_seeds = True
    probe_reply = "Hello."

    def __init__(self, folder, script=None, kind="vllm", max_model_len=1_000_000, expert_layers=0, processed=False):
        super().__init__(script, max_model_len=max_model_len)
        self.folder, self.kind, self.expert_layers, self.processed = folder, kind, expert_layers, processed
        self.tokenizer = Tokenizer(str(folder), "")
        defaults = folder / "generation_config.json"
        self.default_length = json.loads(defaults.read_text()).get("max_new_tokens") if defaults.exists() else None

    async def _listen(self):
        app = web.Application(client_max_size=2**28)
        app.add_routes([web.get("/v1/models", self._models), web.post("/v1/chat/completions", self._chat)])
        app.router.add_post("/tokenize", self._tokenize)
        if self.kind == "sglang":
            app.add_routes([web.post("/generate", self._generate), web.get("/get_model_info", self._model_info)])
        else:
            app.add_routes([web.post("/v1/completions", self._complete), web.post(SCALE_OUT, self._scale_out)])
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port).start()
        self.port = runner.addresses[0][1]
        return runner

    async def _models(self, request):
        if self.routed:
            return web.json_response({"data": [{"id": BASE, "owned_by": "local"}]})
        root = str(self.folder) if self.kind == "vllm" else BASE
        base = {"id": BASE, "owned_by": self.kind, "root": root, "max_model_len": self.max_model_len}
        adapter = {"id": ADAPTER, "owned_by": self.kind, "root": "/adapters/7", "parent": BASE, "max_model_len": None}
        return web.json_response({"data": [base, adapter]})

    async def _model_info(self, request):
        return _json(
            {"tokenizer_path": str(self.folder), "tool_call_parser": "qwen25" if self.has_tool_parser else None}
        )

    async def _body(self, request):
        body = await request.json()
        if self.routed:
            body = {name: value for name, value in body.items() if name not in ROUTER_DROPS}
            if body.get("sampling_params", {}).get("max_new_tokens", 0) is None:
                del body["sampling_params"]["max_new_tokens"]
        return body

    def _render(self, body):
        messages = [message | {"content": _text(message.get("content"))} for message in body["messages"]]
        try:
            return Template(self.tokenizer, body.get("chat_template_kwargs", {})).render(messages, body.get("tools"))
        except TemplateError as error:
            raise _refusal(Fail(400, str(error))) from None

    async def _tokenize(self, request):
        if self.routed:
            raise web.HTTPNotFound
        ids = self._render(await request.json())
        return _json({"count": len(ids), "max_model_len": self.max_model_len, "tokens": ids})

    def _room(self, length, max_tokens, params):
        """How many tokens a prompt of this length may be given; or raises the engine's refusal."""
        context, asked, problem = self.max_model_len, max_tokens or 0, None
        if self.kind == "vllm":
            if fail := vllm_refusal(params, length, max_tokens, context):
                raise _refusal(fail)
            return min(context - length, max_tokens or context)
        if params.get("top_k") == 0:
            problem = "top_k must be -1 (disable) or at least 1, got 0."
        elif length >= context:
            problem = f"The input ({length} tokens) is longer than the model's context length ({context} tokens)."
        elif length + asked > context:
            problem = (
                f"Requested token count exceeds the model's maximum context length of {context} tokens. You requested "
                f"a total of {length + asked} tokens: {length} tokens from the input messages and {asked} tokens."
            )
        elif length >= context - 6:
            problem = f"Input length ({length} tokens) exceeds the maximum allowed length ({context - 6} tokens)."
        if problem:
            raise _refusal(Fail(400, problem))
        return min(context - 2 - length, max_tokens or context)

    async def _sample(self, request, body, prompt, max_tokens, params):
        """The call, its finish reason and its edit; or raises the engine's refusal."""
        room, is_probe = self._room(len(prompt), max_tokens, params), "X-Envserver-Probe" in request.headers
        if is_probe:
            is_seeded = "seed" in params or "sampling_seed" in params
            answer = str(next(self._sampled)) if is_seeded and not self.obeys_seeds else self.probe_reply
        else:
            answer = self.script(self.tokenizer.decode(prompt))
        answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, Fail):
            raise _refusal(answer)
        sample = answer if isinstance(answer, Sample) else Sample(answer)
        ids = self.tokenizer.encode(sample.reply) if isinstance(sample.reply, str) else sample.reply
        ids = ids if sample.finish_reason == "abort" else [*ids, self.tokenizer.eos_token_id]
        for stop in _stops(params):
            ends = (end for end in range(1, len(ids)) if stop in self.tokenizer.decode(ids[:end]))
            ids = ids[: next(ends, None)]
        reason, ids = "length" if len(ids) > room else sample.finish_reason, ids[:room]
        is_greedy = self.kind == "sglang" and params.get("top_k") == 1  # it then skips the temperature
        whole, temperature = prompt + ids, params.get("temperature") or 1 if self.processed and not is_greedy else 1
        logprobs = [logprob(whole, position, temperature) for position in range(len(prompt), len(whole))]
        call = Call(body, request.headers.copy(), prompt, ids, logprobs)
        if not is_probe:
            self.calls.append(call)
        return call, reason, sample.edit

    async def _chat(self, request):
        body = await self._body(request)
        if not self.has_chat:
            return _error(Fail(500, "'NoneType' object has no attribute 'apply_chat_template'"))
        if self.kind == "vllm" and body.get("tools") and not self.has_tool_parser and body.get("tool_choice") != "none":
            return _error(Fail(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'))
        max_tokens = body.get("max_tokens") or (self.default_length if self.kind == "vllm" else None)
        call, reason, edit = await self._sample(request, body, self._render(body), max_tokens, body)
        text = self.tokenizer.decode(call.token_ids, True)
        for stop in _stops(body):
            text = text.partition(stop)[0]
        choice = {
            "message": {"role": "assistant", "content": text},
            "logprobs": {"content": [{"logprob": value} for value in call.logprobs]},
            "finish_reason": reason,
        }
        response = {"choices": [choice], "usage": _usage(call)}
        if self.kind == "vllm":
            choice["token_ids"], response["prompt_token_ids"] = list(call.token_ids), call.prompt_ids
        else:
            response["metadata"] = _versions(call)
            if body.get("return_token_ids"):
                choice |= {"prompt_token_ids": call.prompt_ids, "response_token_ids": list(call.token_ids)}
        return _json(response, edit)

    async def _complete(self, request):
        body = await request.json()
        prompt = body["prompt"]
        if "prompt_logprobs" in body:
            self._room(len(prompt), 1, body)
            scores = [{token: {"logprob": logprob(prompt, at)}} if at else None for at, token in enumerate(prompt)]
            return _json({"choices": [{"prompt_logprobs": scores}]})
        call, reason, edit = await self._sample(request, body, prompt, body.get("max_tokens") or 16, body)
        logprobs = {"token_logprobs": list(call.logprobs)}
        if body.get("logprobs") and body.get("return_tokens_as_token_ids"):
            tops = _tops(call, body["logprobs"])
            logprobs["top_logprobs"] = [{f"token_id:{token}": value for value, token in top} for top in tops]
        choice = self._vllm_choice(call, reason, body) | {"prompt_token_ids": list(prompt), "logprobs": logprobs}
        return _json({"choices": [choice], "usage": _usage(call)}, edit)

    async def _scale_out(self, request):
        if not self.scale_out:
            return _error(Fail(403, "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out."))
        body = await request.json()
        params = body["sampling_params"] | {"cache_salt": body.get("cache_salt")}
        call, reason, edit = await self._sample(request, body, body["token_ids"], params["max_tokens"], params)
        entries = [
            {"logprob": top[0][0], "top_logprobs": [{"token_id": token, "logprob": value} for value, token in top]}
            for top in _tops(call, params["logprobs"])
        ]
        choice = self._vllm_choice(call, reason, params) | _versions(call) | {"logprobs": {"content": entries}}
        choice["sampling_mask"] = [*map(kept, call.token_ids)]
        return _json({"choices": [choice], "usage": _usage(call)}, edit)

    def _vllm_choice(self, call, reason, params):
        choice = {"finish_reason": reason, "token_ids": list(call.token_ids)}
        if self.expert_layers:
            rows = routing(call.prompt_ids + call.token_ids, self.expert_layers)
            np.save(file := io.BytesIO(), rows[params.get("routed_experts_prompt_start", 0) :])
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return choice

    async def _generate(self, request):
        body = await self._body(request)
        prompt, params = body["input_ids"], body["sampling_params"]
        if unknown := params.keys() - SGLANG_SAMPLING:
            return _error(Fail(400, f"Unexpected keyword argument {unknown.pop()!r}"))
        if body.get("logprob_start_len") == 0:
            self._room(len(prompt), 0, params)
            scores = [[logprob(prompt, at) if at else None, token, None] for at, token in enumerate(prompt)]
            return _json({"meta_info": {"input_token_logprobs": scores}})
        call, reason, edit = await self._sample(request, body, prompt, params.get("max_new_tokens", 128), params)
        entries = [[value, token, None] for value, token in zip(call.logprobs, call.token_ids, strict=True)]
        meta = _usage(call) | _versions(call) | {"finish_reason": {"type": reason}, "output_token_logprobs": entries}
        if count := body.get("top_logprobs_num"):
            meta["output_top_logprobs"] = [[[*entry, None] for entry in top] for top in _tops(call, count)]
        if body.get("return_sampling_mask"):
            meta["output_token_sampling_mask"] = [*map(kept, call.token_ids)]
        if self.expert_layers and body.get("return_routed_experts"):
            rows = routing(prompt + call.token_ids, self.expert_layers)[body["routed_experts_start_len"] :]
            meta["routed_experts"] = base64.b64encode(rows.astype("<i4").tobytes()).decode()
        return _json({"output_ids": list(call.token_ids), "meta_info": meta}, edit)


def _text(content):
    return "\n".join(part.get("text", "<image>") for part in content) if isinstance(content, list) else content or ""


def _stops(params):
    stop = params.get("stop") or ()
    return [stop] if isinstance(stop, str) else stop


def _tops(call, count):
    return [likeliest(token, value, count) for token, value in zip(call.token_ids, call.logprobs, strict=True)]


def _versions(call):
    return {"weight_versions": [{"version": "default", "start": 0, "end": len(call.token_ids)}]}


def _usage(call):
    return {"prompt_tokens": len(call.prompt_ids), "completion_tokens": len(call.token_ids)}


def _json(response, edit=None):
    if edit:
        edit(response)
    return web.Response(text=json.dumps(response, separators=(",", ":")), content_type="application/json")


def _refusal(fail):
    kind = {400: web.HTTPBadRequest, 500: web.HTTPInternalServerError}[fail.status]
    return kind(text=json.dumps({"error": {"message": fail.message}}))
