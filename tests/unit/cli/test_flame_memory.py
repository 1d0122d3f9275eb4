"""Profiles that outgrow the memory set aside for them, with the limits scaled down; and inputs past the limits."""

import gzip
import io
import json
import os
import random
from collections import Counter

import pytest

from stallwatch.cli.flames import formats, tree
from stallwatch.cli.flames.difference import difference_graph
from stallwatch.cli.offline.inputs import read_stacks
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.profiles import sorted_stacks
from stallwatch.util import profiles

# As text, some of these sort before a semicolon and some after it.
NAMES = ("a", "a1", "a b", "a_", "b", "é")
GOOD = "job;a 1\njob;b 2\n"
SAMPLE = "job 5/5 [001] 5.000001: 7 cycles:P: \n"
FRAME = "\t  401234 inner+0x1 (/bin/x)\n"


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(sorted_stacks, "MEMORY_BYTES", 20_000)
    monkeypatch.setattr(sorted_stacks, "PAGES_PER_RUN", 4)
    monkeypatch.setattr(tree, "MAX_TREE_BYTES", 100 * tree.NODE_BYTES)
    monkeypatch.setattr(formats, "MAX_NAME_BYTES", 4000)


def read_random(path, seed, names=NAMES):
    """Returns what is read from a file of random stacks, and their true sums."""
    dice, sums = random.Random(seed), Counter()
    with path.open("w") as file:
        for _ in range(2000):
            stack, weight = ";".join(("job", *dice.choices(names, k=dice.randint(1, 5)))), dice.randint(1, 9)
            sums[stack] += weight
            print(stack, weight, file=file)
    return read_stacks(str(path))[0], sums


def by_frame(sums):
    weights = Counter()
    for stack, weight in sums.items():
        frames = tuple(stack.split(";"))
        weights.update({frames[:depth]: weight for depth in range(len(frames) + 1)})
    return weights


def frames_of(node):
    return (*frames_of(node.parent), node.name) if node.parent else ()


@pytest.mark.parametrize("seed", range(3))
def test_sums_are_exact_and_the_tree_has_the_heaviest_frames(seed, tmp_path):
    folded, sums = read_random(tmp_path / "a", seed)
    assert list(folded.items()) == sorted(sums.items()) and len(folded._runs) > 5
    assert (len(folded), sum(folded.values()), folded["job;b"]) == (len(sums), sums.total(), sums["job;b"])
    nodes = list(tree.build_tree(folded).walk(0))
    kept = {frames_of(node): node.weight for node in nodes}
    last = min((weight, -len(frames)) for frames, weight in kept.items())
    assert kept == {frames: weight for frames, weight in by_frame(sums).items() if (weight, -len(frames)) >= last}
    assert 40 < len(nodes) <= 101
    for node in nodes:
        edges = [edge for child in node.children.values() for edge in (child.start, child.start + child.weight)]
        assert (bounded := [node.start, *edges, node.start + node.weight]) == sorted(bounded)


def test_equally_heavy_stacks_that_are_too_deep_to_keep_lose_their_ends():
    root = tree.build_tree({"job" + f";f{number}" * 200: 1 for number in range(5)})
    assert [node.weight for node in root.children["job"].children.values()] == [1] * 5


def test_a_difference_gives_each_sides_exact_share(tmp_path):
    (before, sums_a), (after, sums_b) = read_random(tmp_path / "a", 1), read_random(tmp_path / "b", 2, NAMES[2:])
    graph, in_a, in_b = difference_graph(before, after), by_frame(sums_a), by_frame(sums_b)
    nodes = list(graph.root.walk(0))
    assert len(nodes) > 40
    for node in nodes:
        frames = frames_of(node)
        assert graph.tooltip(node) == f"{in_a[frames] / in_a[()]:.1%} in A, {in_b[frames] / in_b[()]:.1%} in B"


def test_more_names_than_are_remembered_still_give_the_same_stacks(tmp_path):
    folded, sums = read_random(tmp_path / "a", 1, [f"f{number}" for number in range(200)])
    formats.write_speedscope(file := io.BytesIO(), folded, "samples", "title")
    whole = json.loads(file.getvalue())
    (profile,), names = whole["profiles"], [frame["name"] for frame in whole["shared"]["frames"]]
    stacks = [";".join(names[index] for index in sample) for sample in profile["samples"]]
    assert dict(zip(stacks, profile["weights"], strict=True)) == sums and profile["endValue"] == sums.total()
    assert len(names) > 201 and names.count("job") == 1


def test_heavy_names_are_counted_among_many_light_ones(monkeypatch):
    monkeypatch.setattr(profiles, "MAX_COUNTED", 100)
    sums, total = profiles.count_heaviest((name, 1) for n in range(5000) for name in ("hot", f"cold{n}"))
    assert total == 10_000 and 4900 <= sums["hot"] <= 5000 and len(sums) <= 200


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: GOOD + "job;" + "x" * (3 << 20) + ";y 1\n", "longer than 1 MiB"),
        (lambda: "x" * (6 << 20), "longer than 1 MiB"),
        (lambda: GOOD + "job;" * 10_000 + "y 1\n", "more than 10,000 frames"),
        (lambda: SAMPLE + FRAME * 10_001, "more than 10,000 frames"),
        (lambda: "".join(f"job;f{n} 1\n" for n in range(1500)), "1,000 distinct stacks"),
    ],
)
def test_an_input_past_a_limit_is_refused_whole(make, why, tmp_path, monkeypatch):
    monkeypatch.setattr(sorted_stacks, "MAX_STACKS", 1000)
    (tmp_path / "a").write_text(make())
    with pytest.raises(StallwatchError, match=why):
        read_stacks(str(tmp_path / "a"))


def test_a_folded_file_past_the_limit_is_refused_by_its_size(tmp_path):
    (tmp_path / "a").write_text(GOOD * 1000)
    os.truncate(tmp_path / "a", sorted_stacks.MAX_CHARS + 1)
    with pytest.raises(StallwatchError, match="more than 1 GiB of folded stacks"):
        read_stacks(str(tmp_path / "a"))


def test_a_file_that_is_cut_off_is_drawn_with_a_warning(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(GOOD.encode())[:-4])
    warnings = []
    assert read_stacks(str(tmp_path / "a"), warn=warnings.append)[0] == {"job;a": 1, "job;b": 2}
    assert "cut off" in warnings[0]
