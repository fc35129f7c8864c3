"""The failures that reach a client or an operator as a message."""


class Refused(Exception):
    """A request that was not carried out and changed nothing. The message is for the client."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.param = param


class Exhausted(Refused):
    """The server is full; the same request may succeed later."""

    def __init__(self, message: str) -> None:
        super().__init__("resource_exhausted", message)


class ResponseFailed(Exception):
    """One response cannot go on. The message is for the client."""


class SpeechCutShort(Exception):
    """Speech reached its length budget. The audio before it was delivered and is good."""


class SetupError(Exception):
    """The server cannot start. The message tells the operator what to change."""
