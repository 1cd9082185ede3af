"""The child process of `embedded_model`. It prints one line, its base URL or why it cannot start.

It takes the model's name and no options, and ends when its stdin closes. People run `envserver model`.
"""

import asyncio
import os
import sys
import threading

from envserver._embedded.serving import serve


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        asyncio.run(serve(sys.argv[1], "127.0.0.1", 0, processed_logprobs=False))
    except Exception as error:
        print(*str(error).split(), flush=True)
        sys.exit(1)
