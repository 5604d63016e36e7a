"""What autopar raises. Only `AutoparError` is public; the subclasses name the kind of refusal in tracebacks."""

from collections.abc import Iterable


class AutoparError(RuntimeError):
    """The base of every refusal. The message gives the cause and the way out."""


class StrategyError(AutoparError):
    """The strategy or the cluster is malformed, or does not suit the model or the world."""


class CaptureError(AutoparError):
    """The model does something that a static graph cannot reproduce."""


class OutOfStepError(AutoparError):
    """The ranks are not doing the same thing, or one of them is gone."""


class VerifierError(AutoparError):
    """A pass left an ill-formed program."""


class CheckpointError(AutoparError):
    """A checkpoint cannot be written, is damaged, or does not fit what it is loaded into."""


def listed(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest or "nothing"
