"""Holds the words that a report's author adds to it: a title and notes."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Cover:
    """Holds a title and notes as plain text. Neither is read as HTML or Markdown."""

    title: str = ""
    notes: str = ""

    @property
    def paragraphs(self) -> list[list[str]]:
        """Returns the lines of each paragraph of the notes."""
        text = "\n".join(line.strip() for line in self.notes.expandtabs(4).splitlines())
        return [paragraph.split("\n") for paragraph in re.split(r"\n{2,}", text.strip()) if paragraph]


NO_COVER = Cover()
