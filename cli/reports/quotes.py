"""Takes a verdict's own words into a report.

A summary is in the present tense, and holds names and messages that no rule could safely put into another. So once its
cause is over it is quoted, with its time. Only the parts that the engine puts around a case's words are left out, since
a card tells them from the verdict's fields. If none is found, the quotation is only longer.
"""

import re

from stallwatch.schema.verdicts import Verdict

_STALL_OPENING = re.compile(r".*? loses [\d.]+% of its time ")
_OTHER_OPENING = re.compile(r"^.*?(?: latency is \d| has made no (?:step|progress) for \d)(?:[^.]|\.\d)*\. ")
_REMARKS = re.compile(
    r"; (?:rank [^;]* holds up the others|steps take |it has (?:come \d|got worse|eased)|lately \d)[^;]*$"
    r"|\. More replicas [\w ]+\.$"
)
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")


def first_sentence(verdict: Verdict) -> str:
    return f"{_SENTENCE_END.split(verdict.summary, maxsplit=1)[0].removesuffix('.')}."


def later_sentences(verdict: Verdict) -> str:
    rest = _SENTENCE_END.split(verdict.summary, maxsplit=1)[1:]
    return f"{rest[0].removesuffix('.')}." if rest else ""


def quotation(verdict: Verdict, time: str) -> str:
    """Returns a sentence in the past tense that quotes what the verdict's case said at that time."""
    words = _REMARKS.sub("", verdict.summary).removesuffix(".")
    if verdict.lost and (opening := _STALL_OPENING.match(words)):
        return f"The time was lost “{words[opening.end() :]}”, as logged at {time}."
    return f"At {time}, stallwatch logged: “{_OTHER_OPENING.sub('', words)}”."
