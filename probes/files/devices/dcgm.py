"""Reads the results of `dcgmi diag` and `dcgmi health`, as tables or JSON, and gives `Matches`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from stallwatch.probes.files.devices.output import MatchList, sorted_json_pairs
from stallwatch.probes.files.reader import CommandOutputReader, Reading, known
from stallwatch.signatures import dcgm
from stallwatch.signatures.signature import Signature

# `dcgmi diag` cuts a message after this many characters, also within a word.
ROW_CHARS = 45
MAX_RESULTS, MAX_MESSAGE_CHARS, MAX_MESSAGES, MAX_DEVICES = 20_000, 4000, 64, 64
_ROW = re.compile(r"\s*\|([^|]{1,60})\|([^|]*)\|?$")
_STATUS = re.compile(r"(?:([A-Za-z]{3,12}) ?(\d{1,4}): )?(Pass|Fail|Warn|Skip|Not Run)(?: - (?:All|GPUs?: ([\d, ]+)))?")
_HEALTH = {"Healthy": "Pass", "Warning": "Warn", "Failure": "Fail"}
_OVERALL = "Overall Health"
_SUBTEST = re.compile(rf"({dcgm.TEST_NAMES}): ")
_MESSAGE_LABEL = re.compile(r"(Warning|Error|Info)(?:: ([A-Za-z]{3,12}) ?(\d{1,4}))?")
_GPU = re.compile(r"\bGPU[ :]?(\d{1,3})\b")


@dataclass
class _Message:
    """Holds one error or warning, with the device that its label names."""

    line: int
    device: str = ""
    text: str = ""

    def extend(self, piece: str) -> None:
        if len(self.text) < MAX_MESSAGE_CHARS:
            self.text += piece


@dataclass
class _Result:
    """Holds the status of one test, or of one health watch, for some devices."""

    line: int
    test: str
    status: str = ""
    devices: list[str] = field(default_factory=list)
    messages: list[_Message] = field(default_factory=list)

    def message(self, line: int, device: str = "") -> _Message:
        """Begins a message."""
        message = _Message(line, device)
        if len(self.messages) < MAX_MESSAGES:
            self.messages.append(message)
        return message


def _table_results(lines: Iterable[tuple[int, str]]) -> Iterator[_Result]:
    """Yields each result as it begins; its messages are added afterwards."""
    test, device, result, message, cuts_words = "", "", None, None, True
    for number, row in ((number, row) for number, line in lines if (row := _ROW.match(line))):
        label, value = row[1].strip(), row[2].strip()
        if status := _STATUS.fullmatch(value):
            test, message, cuts_words = label or test, None, True
            listed = [f"GPU {index}" for index in re.findall(r"\d{1,4}", status[4] or "")[:MAX_DEVICES]]
            devices = [f"{status[1]} {status[2]}"] if status[1] else listed
            if not (label or status[1]) and result and result.status == "Fail":
                continue  # the messages that follow are of the failure, and not of the GPUs that were skipped
            yield (result := _Result(number, test, status[3], devices))
        elif value in _HEALTH or (label in ("GPU", "Switch", "CPU") and not value):
            name, message, cuts_words = label.removeprefix("->").strip(), None, False
            if not value:
                test = name
                continue
            if index := re.fullmatch(r"(?:GPU ID: )?(\d{1,4})", name):  # old versions put the message right below it
                device, name = f"{test if test in ('Switch', 'CPU') else 'GPU'} {index[1]}", _OVERALL
            elif name == _OVERALL:
                device = ""
            yield (result := _Result(number, name, _HEALTH[value], [device] if device else []))
            message = result.message(number + 1)
        elif head := _MESSAGE_LABEL.fullmatch(label):
            if result is None:
                yield (result := _Result(number, "a test", "Fail"))
            named = f"{head[2]} {head[3]}" if head[2] else ""
            message = _Message(number) if head[1] == "Info" else result.message(number, named)
        elif label:
            message = None
        if message and value and value not in _HEALTH:
            piece = row[2].removeprefix(" ").rstrip()
            message.extend(piece if cuts_words and len(piece) >= ROW_CHARS else f"{piece} ")


def _json_results(lines: Iterable[tuple[int, str]]) -> Iterator[_Result]:
    """Yields each result as it begins. With the keys sorted, a device precedes its status, and that its warnings."""
    test, group, devices, result, message, list_key = "", "GPU", list[str](), None, None, ""
    for number, key, value in sorted_json_pairs(lines):
        list_key = key or list_key
        if key == "name":
            test, devices, result = value, [], None
        elif key == "entity_group" or key in ("GPU", "Switch"):
            group = value or key
        elif key in ("gpu_id", "gpu_ids", "entity_id") or key.isdecimal():
            devices = [f"{group} {index}" for index in re.findall(r"\d{1,4}", value or key)[:MAX_DEVICES]]
        elif key == "status" and (status := _STATUS.match(value.capitalize())):
            yield (result := _Result(number, test, status[3], devices))
            devices = []
        elif key == "runtime_error":
            yield (result := _Result(number, "software", "Fail", messages=[_Message(number, text=value)]))
        elif key.endswith(" system") or key in (_OVERALL, "Driver"):
            yield (result := _Result(number, key, devices=devices))
            message = result.message(number)
        elif result and key == "value" and not result.status:
            result.status = _HEALTH.get(value, "")
        elif result and value and list_key in ("warning", "warnings"):
            result.message(number).extend(value)
        elif message and value and list_key == "overflow":
            message.extend(f"{value} ")


def _signatures_of(text: str) -> list[Signature]:
    """Returns the signatures in a message. Blanks are left out, since one at the end of a row cannot be seen."""
    squeezed = "".join(text.split())
    found = [one for one in dcgm.MESSAGES if one.regex.search(squeezed)]
    return [one for one in found if one is not dcgm.SETUP] or found


def _signature_of_test(test: str) -> Signature:
    return next(one for one in dcgm.TESTS if one.regex.search(test))


def _add_failures_without_message(results: list[_Result], matches: MatchList, source: str) -> None:
    """Adds the failed tests that no message explains, but not a row that only sums up others."""
    explained = {one.test for one in results if any(message.text.strip() for message in one.messages)}
    if any(one.test != _OVERALL and one.status in ("Fail", "Warn") for one in results):
        explained.add(_OVERALL)
    failed = [one for one in results if one.status == "Fail" and one.test not in explained]
    with_devices = {one.test for one in failed if one.devices}
    for result in (one for one in failed if one.devices or one.test not in with_devices):
        signature, test = _signature_of_test(result.test), result.test[:60]
        for device in result.devices or ["A GPU"]:
            matches.add(signature, f"{source}:{result.line}", f"{test}: Fail", device=device, test=test)


def _add_messages(result: _Result, matches: MatchList, source: str) -> None:
    for message in (one for one in result.messages if one.text.strip()):
        subtest = _SUBTEST.match(message.text)  # DCGM 4 runs its quick checks as one test
        test = subtest[1] if subtest else result.test[:60]
        in_text = _GPU.search(message.text)
        devices = [message.device] if message.device else [f"GPU {in_text[1]}"] if in_text else result.devices
        over = None if result.status in ("Fail", "Warn") else "the test did not fail"
        unknown = (
            [_signature_of_test(test)] if result.status == "Fail" else [dcgm.WARNING] if result.status == "Warn" else []
        )
        for signature in _signatures_of(message.text) or unknown:
            for device in devices or ["A GPU"]:
                matches.add(signature, f"{source}:{message.line}", message.text, over, device=device, test=test)


class Dcgm(CommandOutputReader):
    """Sorts DCGM's failures by their messages, or by their test where there is no message."""

    kind = "dcgmi"
    marks = (
        *("| Diagnostic ", "| Pass  ", "| Pass - ", "| Fail  ", "| Fail - ", ": Fail  ", "| Overall Health"),
        *('"test_categories"', '"DCGM Diagnostic"', '"DCGM GPU Diagnostic"', '"Overall Health"'),
    )
    start = re.compile(
        r"\| Diagnostic +\| Result|\| Health Monitor Report|\| Overall Health"
        rf"|\| (?i:{dcgm.TEST_NAMES}) +\| (?:Pass|Fail|Warn|Skip)|\| {{20,30}}\| (?:GPU\d+: Fail|Fail - GPU)"
        r'|(?:\{ ?)?"(?:DCGM (?:GPU )?Diagnostic|test_categories|body|Overall Health)" ?:'
    )

    def parse(self) -> Reading | None:
        both = chain(_table_results(self.lines()), _json_results(self.lines(whole=True)) if self._has_json() else ())
        results, matches = list(islice(both, MAX_RESULTS)), MatchList()
        for result in results:
            _add_messages(result, matches, self.name)
        _add_failures_without_message(results, matches, self.name)
        named = [one for one in results if one.test != _OVERALL] or results
        tests = {status: {one.test for one in named if one.status == status} for status in ("Pass", "Fail", "Skip")}
        facts = known(passed=len(tests["Pass"] - tests["Fail"]), failed=len(tests["Fail"]), skipped=len(tests["Skip"]))
        return Reading(facts, matches.samples()) if results else None

    def _has_json(self) -> bool:
        keys = [mark for mark in self.marks if mark.startswith('"')]
        return any(key in line for _, line in self.lines(whole=True) for key in keys)
