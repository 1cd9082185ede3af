"""Loads a model and serves it: what `envserver model` and a server's child process both run."""

import asyncio
import os


async def serve(model: str, host: str, port: int, processed_logprobs: bool) -> None:
    """Prints the base URL once the model has loaded, and never returns."""
    # BLAS threads spin while they wait for each other, so they must not compete with the workers for cores.
    os.environ.setdefault("OMP_NUM_THREADS", str(min(4, max(1, (os.cpu_count() or 1) // 2))))
    # Imported late, since numpy reads the thread count as it loads.
    from envserver._embedded.checkpoint import Checkpoint
    from envserver._embedded.engine import Engine
    from envserver._embedded.llama import Llama
    from envserver._embedded.server import ModelServer
    from envserver._embedded.text import TextCodec

    checkpoint = Checkpoint(model)
    codec = TextCodec(checkpoint)
    engine = Engine(Llama(checkpoint), codec, processed_logprobs=processed_logprobs)
    print(await ModelServer(model, engine, codec).listen(host, port), flush=True)
    await asyncio.Event().wait()
