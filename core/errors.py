"""Defines the errors that a user can act on. Each message is one line, and names the cause."""


class StallwatchError(Exception):
    """stallwatch could not read its input or do what was asked."""


class DaemonUnreachable(StallwatchError):
    """No daemon answers on the socket, or the connection to it was lost."""


def reason(error: BaseException) -> str:
    """Returns the cause of an error in a few words, without the errno or the file name that Python adds."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    return str(error) or type(error).__name__
