"""The inputs that people bring, read in place from ../shared/field. Their labels are model-labelled."""

import json
import random

from support.command import shared
from support.expectations import mistakes
from support.wrappers import FINISHES, PREFIXES

SAVED_AS = {
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with a mark": lambda text: text.encode("utf-8-sig"),
    "with no last newline": lambda text: text.rstrip("\n").encode(),
}


def entries():
    return json.loads(shared("field/expected.json").read_text())


def test_every_input():
    found = {entry["file"]: mistakes(shared(f"field/{entry['file']}"), entry) for entry in entries()}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


def test_every_text_under_a_random_wrapper_and_as_an_editor_saves_it(tmp_path):
    for entry in (one for one in entries() if one["file"].endswith((".txt", ".json"))):
        dice, text = random.Random(entry["file"]), shared(f"field/{entry['file']}").read_text()
        prefix, finish, form = (dice.choice(list(table)) for table in (PREFIXES, FINISHES, SAVED_AS))
        for content in (FINISHES[finish](PREFIXES[prefix](text)).encode(), SAVED_AS[form](text)):
            (tmp_path / "input").write_bytes(content)
            assert mistakes(tmp_path / "input", entry) == [], (entry["file"], prefix, finish, form)
