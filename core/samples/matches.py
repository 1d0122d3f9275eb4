"""Defines the messages that were found to match a signature of `stallwatch.signatures`."""

from stallwatch.samples.records import Record, Sample


class Match(Record, frozen=True):
    """Counts the messages that match one signature, and have one subject."""

    signature: str
    source: str
    """Where the first is."""
    text: str = ""
    """The first message, without its prefix."""
    values: dict[str, str] = {}
    """What fills the signature's sentences. `hosts`, with blanks between them, become those of the verdict."""
    count: int = 1
    over: str | None = None
    """Why it is only a note, such as `the node has restarted since`."""
    since: str | None = None
    """What has ended the fault after it did harm. It is then still a risk, but warrants no drain."""


class Matches(Sample, frozen=True):
    """Holds the matches in the output of one tool."""

    matches: tuple[Match, ...] = ()
