"""Redacts stored records, by the rule that `fields.py` gives for each text field."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from typing import TypeVar

from stallwatch.daemon.history.redaction.aliases import Aliases, split_pid
from stallwatch.daemon.history.redaction.fields import Text
from stallwatch.daemon.history.redaction.public_code import is_public_frame
from stallwatch.daemon.history.redaction.sentences import Sentences, private_functions
from stallwatch.daemon.history.redaction.vocabulary import is_own_word
from stallwatch.daemon.history.redaction.walks import Collector, Rewriter
from stallwatch.schema.history import Digest, NameKind
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import printable

T = TypeVar("T")

_PYTHON_FRAME = re.compile(r"(.*?) \((.*):(\d+)\)", re.DOTALL)
# The kinds of names that a case may put into a sentence, where no shape gives them away.
_CITED = (Text.JOB, Text.HOST, Text.PROCESS, Text.USER, Text.POD, Text.PATH, Text.SERIAL, Text.LIBRARY, Text.UNKNOWN)


class Redactor:
    """Makes redacted copies of records.

    First show all that an export will hold to `study`, so that `of` knows the names in its sentences.
    """

    def __init__(self) -> None:
        self._aliases = Aliases()
        self._collector, self._pods = Collector(), dict[str, None]()
        self._seen = self._collector.seen
        self._rewriter = Rewriter(self._hidden, lambda verdict: self._with_functions(self._functions_of(verdict)))
        self._with_functions = lru_cache(16)(lambda functions: Rewriter(partial(self._hidden, functions=functions)))

    def study(self, value: object) -> None:
        """Takes note of the names in a stored record."""
        if isinstance(value, Digest):
            self.learn(value.names)
        self._collector.add(value, Text.SENTENCE)

    def learn(self, names: Mapping[str, NameKind]) -> None:
        """Takes note of names whose samples may be gone."""
        for name, kind in names.items():
            if kind == "pod":
                self._pods[name] = None
            else:
                self._seen[Text(kind)][name] = None

    def of(self, value: T) -> T:
        """Returns a redacted copy of a stored record, or of a sentence."""
        hidden: T = self._rewriter.copy(value, Text.SENTENCE)
        return hidden

    def _functions_of(self, verdict: Verdict) -> frozenset[str]:
        """Returns the words of the job's functions that a verdict is about. Its remedy may use them with no file."""
        texts = (verdict.summary, verdict.remedy, *(one.name for one in verdict.evidence))
        # The lines that grew are always cited in full, and a model's `forward` must not take the phase's name with it.
        functions = list(private_functions(texts, but=verdict.steps.functions if verdict.steps else ()))
        if verdict.culprit in self._functions:
            functions.append(verdict.culprit)
        return frozenset(word for function in functions for word in function.split("."))

    def _hidden(self, kind: Text, text: str, functions: frozenset[str] = frozenset()) -> str:
        sentences = self._sentences  # first, so that aliases are numbered in the order in which names were met
        match kind:
            case Text.PUBLIC:
                return text
            case Text.SYSTEM:
                return sentences.redact_system(text)
            case Text.SENTENCE:
                return sentences.redact_own(text, functions)
            case Text.PYTHON_FRAME:
                frame = _PYTHON_FRAME.fullmatch(text)
                if frame:
                    return self._aliases.python_frame(*frame.groups())
                return sentences.redact_own(text) if text.startswith("[") else self._aliases.function(text)
        return self.alias(kind, text)

    def alias(self, kind: Text, name: str) -> str:
        """Returns what stands for a name of this kind. That is the name itself, if it is public."""
        special: dict[Text, Callable[[str], str]] = {
            Text.VERDICT_ID: self._aliases.verdict_id,
            Text.JOB: self._aliases.job,
            Text.PROCESS: self._aliases.process,
            Text.PATH: self._aliases.path,
            Text.FUNCTION: self._aliases.function,
            Text.LIBRARY: self._aliases.library,
            Text.DROPPED: lambda _: Text.DROPPED.value,
        }
        return special[kind](name) if kind in special else self._aliases.alias(kind.value, name)

    def _frames(self, *, public: bool) -> Iterator[re.Match[str]]:
        frames = filter(None, map(_PYTHON_FRAME.fullmatch, self._seen[Text.PYTHON_FRAME]))
        return (frame for frame in frames if is_public_frame(frame[1], frame[2]) == public)

    @cached_property
    def _functions(self) -> set[str]:
        return {*self._seen[Text.FUNCTION], *(frame[1] for frame in self._frames(public=False))}

    @cached_property
    def _sentences(self) -> Sentences:
        self._aliases.system_names.update(self._seen[Text.SYSTEM])
        names: dict[str, str] = {}
        public = [*self._seen[Text.PUBLIC], *self._seen[Text.SYSTEM], *(one[0] for one in self._frames(public=True))]
        for real, alias in self._cited_names():
            if real == alias:
                public.append(real)
            elif real.strip("/ "):
                names.setdefault(real, alias)
                names.setdefault(printable(real), alias)
        return Sentences(self._aliases, names, self._functions, public)

    def _cited_names(self) -> Iterator[tuple[str, str]]:
        """Yields each form in which a sentence may hold a name that was met, with its alias."""
        for kind in _CITED:
            for name in self._seen[kind]:
                yield from self._forms(kind, name)
        for name in self._pods:
            namespace, _, pod = name.partition("/")
            yield name, f"{self.alias(Text.NAMESPACE, namespace)}/{self.alias(Text.POD, pod)}"

    def _forms(self, kind: Text, name: str) -> Iterator[tuple[str, str]]:
        if kind is Text.PROCESS:
            name = split_pid(name)[0]
        if kind is Text.PATH and not re.search(r"^[^/]|[\s`'\",;:()]", name):
            return  # it is found by its shape
        if kind is Text.UNKNOWN and all(word.isalpha() and is_own_word(word) for word in name.split()):
            return  # it names nobody, and our own words would be replaced with it
        alias = self.alias(kind, name)
        if kind is Text.JOB and ":" in name:
            (scheme, _, number), hidden = name.partition(":"), alias.partition(":")[2]
            yield from ((f"{word} {number}", f"{word} {hidden}") for word in ("Job", "job"))
            if scheme == "pod":
                yield number, hidden
        elif kind is Text.HOST and not name[:1].isdigit():
            yield name.partition(".")[0], alias
        yield name, alias
