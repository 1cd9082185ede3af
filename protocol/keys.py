"""CURVE key files. Each holds one side's pair and the server's public key, so a client needs just that file."""

import os
from pathlib import Path
from typing import Annotated, Self

import msgspec
import zmq

from envserver.protocol.errors import AuthenticationError

_Z85 = r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}"
_Key = Annotated[str, msgspec.Meta(pattern=f"^{_Z85}$")]


class KeyFile(msgspec.Struct, frozen=True):
    public: _Key
    secret: _Key
    server: _Key
    version: int = 1

    def __repr__(self) -> str:
        return f"KeyFile(public={self.public!r})"

    @classmethod
    def generate(cls, server: str | None = None) -> Self:
        """Makes a key pair for a peer of the server with this public key or, without `server`, for a server."""
        public, secret = (key.decode() for key in zmq.curve_keypair())
        return cls(public, secret, server or public)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return msgspec.json.decode(Path(path).expanduser().read_text(encoding="utf-8-sig"), type=cls)
        except (OSError, ValueError) as error:
            raise AuthenticationError(
                f"cannot read the key file {path} (`envserver keys` makes one): {error}"
            ) from None

    def write(self, path: Path) -> None:
        """Writes a new file that only its owner can read. Never overwrites."""
        path.touch(mode=0o600, exist_ok=False)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
