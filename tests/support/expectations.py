"""Checks an answer against an entry of an `expected.json`, whose keys ../shared/field/README.md describes.

`python -m support.expectations FOLDER [NAME_PREFIX...]` scores a folder of inputs that has such a file.
"""

import json
import sys
from pathlib import Path

import msgspec

from stallwatch import StallwatchError
from support.files import analyzed


def _text(verdicts):
    return json.dumps(msgspec.to_builtins(list(verdicts)), ensure_ascii=False)


def mistakes(path, entry):
    """Lists what is wrong with the answer for a file or folder."""
    try:
        result = analyzed(path)
    except StallwatchError as error:
        return [f"not read: {error}"]
    alarms = [verdict for verdict in result.verdicts if verdict.alarming]
    cases, ranks = {one.case for one in alarms}, {rank for one in alarms for rank in one.ranks}
    wanted, any_of, quiet = set(entry.get("raise", ())), set(entry.get("raise_any", ())), entry.get("quiet", ())
    found = [f"missed {case}" for case in wanted - cases]
    found += [f"missed all of {sorted(any_of)}"] if any_of and not any_of & cases else []
    found += [f"raised {case}" for case in (cases - wanted - any_of if quiet == "all" else cases & set(quiet))]
    if "culprit_ranks" in entry:
        culprits = set(entry["culprit_ranks"])
        if not culprits <= ranks <= culprits | set(entry.get("also_allowed_ranks", ())):
            found.append(f"blamed ranks {sorted(ranks)}, not {sorted(culprits)}")
    found += [f"did not say {words}" for words in entry.get("mention", ()) if words not in _text(alarms)]
    found += [f"said {words}" for words in entry.get("never_say", ()) if words in _text(result.verdicts)]
    found += [f"ruled out {case}" for case in entry.get("not_ruled_out", ()) if case in result.ruled_out]
    if "drain" in entry and entry["drain"] != (result.exit_status() == 4):
        found.append(f"exit status {result.exit_status()}")
    return found


if __name__ == "__main__":
    folder, prefixes = Path(sys.argv[1]), tuple(sys.argv[2:]) or ("",)
    entries = [one for one in json.loads((folder / "expected.json").read_text()) if one["file"].startswith(prefixes)]
    wrong = {one["file"]: found for one in entries if (found := mistakes(folder / one["file"], one))}
    for name, found in wrong.items():
        print(f"{name}: {'; '.join(found)}")
    print(f"{len(entries) - len(wrong)} of {len(entries)} right")
    sys.exit(bool(wrong))
