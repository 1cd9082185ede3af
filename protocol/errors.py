"""The errors that a client raises. A rollout that fails is not raised: it comes back with `error` set."""


class EnvServerError(Exception):
    """The base of every error that a client raises."""


class RequestError(EnvServerError):
    """A request that can never succeed. `code` is one of the refusal codes in docs/reference/wire.md."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class ServerUnavailable(EnvServerError):
    """No server answered in time."""


class PauseLapsed(EnvServerError):
    """A pause ended without `resume`, because the server did not hear from its client for a whole lease."""


class AuthenticationError(EnvServerError):
    """The keys of the two sides do not match, or a key file cannot be read."""
