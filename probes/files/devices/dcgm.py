"""Reads the results of `dcgmi diag` and `dcgmi health`, as tables or JSON, and gives `Matches`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from stallwatch.probes.files.devices.output import MatchList, json_pairs
from stallwatch.probes.files.reader import CommandOutputReader, Reading, known
from stallwatch.signatures import dcgm
from stallwatch.signatures.signature import Signature

# `dcgmi diag` cuts a message after this many characters, also within a word.
ROW_CHARS = 45
MAX_RESULTS, MAX_MESSAGE_CHARS, MAX_MESSAGES = 20_000, 4000, 64
_ROW = re.compile(r"\s*\|([^|]{1,60})\|([^|]*)\|?$")
_STATUS = re.compile(r"(?:([A-Za-z]{3,12}) ?(\d{1,4}): )?(Pass|Fail|Warn|Skip|Not Run)(?: - (?:All|GPUs?: ([\d, ]+)))?")
_HEALTH = {"Healthy": "Pass", "Warning": "Warn", "Failure": "Fail"}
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
            listed = [f"GPU {index}" for index in re.findall(r"\d{1,4}", status[4] or "")]
            devices = [f"{status[1]} {status[2]}"] if status[1] else listed
            if not (label or status[1]) and result and result.status == "Fail":
                continue  # the messages that follow are of the failure, and not of the GPUs that were skipped
            yield (result := _Result(number, test, status[3], devices))
        elif value in _HEALTH or (label in ("GPU", "Switch", "CPU") and not value):
            name, message, cuts_words = label.removeprefix("->").strip(), None, False
            if not value:
                test = name
            elif index := re.fullmatch(r"(?:GPU ID: )?(\d{1,4})", name):
                device = f"{test if test in ('Switch', 'CPU') else 'GPU'} {index[1]}"
            else:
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
    """Yields each result as it begins. dcgmi sorts its keys, so a device precedes its status, and that its warnings."""
    test, group, devices, result, message, list_key = "", "GPU", list[str](), None, None, ""
    for number, key, value in json_pairs(lines):
        list_key = key or list_key
        if key == "name":
            test, devices, result = value, [], None
        elif key == "entity_group" or key in ("GPU", "Switch"):
            group = value or key
        elif key in ("gpu_id", "gpu_ids", "entity_id") or key.isdecimal():
            devices = [f"{group} {index}" for index in re.findall(r"\d{1,4}", value or key)[:64]]
        elif key == "status" and (status := _STATUS.match(value.capitalize())):
            yield (result := _Result(number, test, status[3], devices))
            devices = []
        elif key == "runtime_error":
            yield (result := _Result(number, "software", "Fail", messages=[_Message(number, text=value)]))
        elif key.endswith(" system") or key in ("Overall Health", "Driver"):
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


def _add_matches(result: _Result, matches: MatchList, source: str) -> None:
    by_test = next(one for one in dcgm.TESTS if one.regex.search(result.test))
    test = result.test[:60]
    for message in (one for one in result.messages if one.text.strip()):
        in_text = _GPU.search(message.text)
        devices = [message.device] if message.device else [f"GPU {in_text[1]}"] if in_text else result.devices
        over = None if result.status in ("Fail", "Warn") else "the test did not fail"
        unknown = [by_test] if result.status == "Fail" else [dcgm.WARNING] if result.status == "Warn" else []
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
        explained = {one.test for one in results if any(message.text.strip() for message in one.messages)}
        of_devices = {one.test for one in results if one.status == "Fail" and one.devices}
        has_details = any(one.test != "Overall Health" and one.status in ("Fail", "Warn") for one in results)
        for result in results:
            _add_matches(result, matches, self.name)
            is_summary = (
                has_details if result.test == "Overall Health" else not result.devices and result.test in of_devices
            )
            if result.status == "Fail" and result.test not in explained and not is_summary:
                signature = next(one for one in dcgm.TESTS if one.regex.search(result.test))
                for device in result.devices or ["A GPU"]:
                    text = f"{result.test}: Fail"
                    matches.add(signature, self.cite(result.line), text, device=device, test=result.test[:60])
        tests = {status: {one.test for one in results if one.status == status} for status in ("Pass", "Fail", "Skip")}
        facts = known(passed=len(tests["Pass"] - tests["Fail"]), failed=len(tests["Fail"]), skipped=len(tests["Skip"]))
        return Reading(facts, matches.samples()) if results else None

    def _has_json(self) -> bool:
        keys = [mark for mark in self.marks if mark.startswith('"')]
        return any(key in line for _, line in self.lines(whole=True) for key in keys)
