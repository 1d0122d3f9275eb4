"""The SVG, in an XML parser and in a real browser."""

import xml.etree.ElementTree as ElementTree

import pytest

from stallwatch.cli.flames.difference import difference_graph
from stallwatch.cli.flames.svg import MAX_FRAMES, draw, graph_of
from stallwatch.util.profiles import fold_jobs
from support.browser import seen
from support.marks import needs
from support.samples import profile

HOSTILE = ']]></script><b x="1">&\x1b'
FOLDED = {"job;read;copy": 500, "job;read;read;lock": 250, "job;write": 150, f"{HOSTILE};[user]": 100}
# A thin tower of imports, which comes first in the alphabet, beside a deep model.
TOWER = ";".join(f"_import_{depth} (lib/a.py:1)" for depth in range(150))
MODEL = ";".join(f"Block.forward_{depth} (model/layers.py:1)" for depth in range(60))
DEEP = {f"job;{TOWER}": 10, f"job;{MODEL};[libtorch_cpu.so] sgemm": 900, "job;load (data/set.py:7)": 90}

# Clicks and searches as a user would, then leaves what it saw where --dump-dom prints it.
DRIVER = """<script>
const frame = (name) => document.querySelector(`[data-name="${name}"]`);
const width = (name) => Math.round(frame(name).querySelector("rect").getBoundingClientRect().width);
const seen = [width("copy")];
frame("read").dispatchEvent(new MouseEvent("click"));
seen.push(width("copy"), width("write"));
window.prompt = () => "READ";
window.dispatchEvent(new KeyboardEvent("keydown", {key: "/"}));
seen.push(document.querySelector(".matched").textContent);
window.dispatchEvent(new KeyboardEvent("keydown", {key: "Escape"}));
seen.push(width("write"));
const shown = () => [width("f40") > 0, Number(document.documentElement.getAttribute("height"))];
seen.push(...shown());
frame("f0").dispatchEvent(new MouseEvent("click"));
seen.push(...shown());
document.querySelector(".details").textContent = "SEEN" + JSON.stringify(seen);
</script></svg>"""


def test_widths_follow_the_weights_and_names_stay_text():
    frames = {g.get("data-name"): g for g in ElementTree.fromstring(draw(graph_of(FOLDED), HOSTILE)).findall("{*}g")}
    widths = {name: float(g.find("{*}rect").get("width")) for name, g in frames.items()}
    assert (widths["job"] / widths["all"], widths["copy"] / widths["all"]) == pytest.approx((0.9, 0.5))
    assert HOSTILE.replace("\x1b", "\\x1b") in frames


def test_samples_at_different_rates_add_up_by_time_and_a_semicolon_makes_no_frame():
    fast = profile((99, "a", {"name": "x;y"}))
    slow = type(fast)(hz=10, stacks=profile((10, "b")).stacks)
    assert fold_jobs([fast, slow], ()) == {"x:y;a": pytest.approx(10**6, abs=1), "python;b": 10**6}


@needs("chromium")
def test_it_zooms_and_searches_in_a_browser(tmp_path):
    page = tmp_path / "flame.svg"
    tower = ";".join(f"f{depth}" for depth in range(41))
    folded = FOLDED | {"job;write": 140, f"job;write;{tower}": 10}
    page.write_text(draw(graph_of(folded), "test").replace("</svg>", DRIVER))
    assert seen(page) == [590, 787, 0, "Matched: 75.0%", 177, False, 104 + 7 * 17, True, 104 + 44 * 17]


def drawn(graph):
    """Each frame that shows with no script, by name: its x, y, width and label."""
    frames = (g for g in ElementTree.fromstring(draw(graph, "test")).findall("{*}g") if not g.get("display"))
    return {
        g.get("data-name"): (
            *(float(g.find("{*}rect").get(key)) for key in ("x", "y", "width")),
            g.find("{*}text").text,
        )
        for g in frames
    }


@pytest.mark.parametrize("graph", [graph_of(DEEP), difference_graph(DEEP, DEEP | {"job;load (data/set.py:7)": 95})])
def test_a_deep_graph_opens_on_its_widest_frames_with_their_labels(graph):
    frames = drawn(graph)
    widest = [frames[name] for name in ("all", "job", *MODEL.split(";"))]
    assert [(x, y) for x, y, *_ in widest] == [(10, 80 + 17 * depth) for depth in range(62)]
    assert widest[2][3] == "Block.forward_0 (model/layers.py:1)" and frames["load (data/set.py:7)"][3] == "load"
    assert frames["load (data/set.py:7)"][0] < frames["_import_0 (lib/a.py:1)"][0]
    assert "_import_62 (lib/a.py:1)" in frames and "_import_63 (lib/a.py:1)" not in frames


def test_a_narrow_label_keeps_the_function():
    names = ("[libtorch_cpu.so] at::add", "Attention.forward (model/a.py:3)", "copy_user_enhanced_fast_string")
    frames = drawn(graph_of({"job;rest": 79} | {f"job;{name}": 7 for name in names}))
    assert [frames[name][3] for name in names] == ["at::add", "forward", "copy_user…"]


def test_the_frames_of_a_huge_profile_are_bounded_and_the_widest_stay():
    folded = {f"job;a{n};b;c;d;e": 10 for n in range(2000)} | {f"job;dust{n}": 1 for n in range(5000)}
    names = [node.name for node in graph_of(folded | {"job;z;hot": 900}).nodes()]
    assert len(names) == MAX_FRAMES and names[:4] == ["all", "job", "z", "hot"] and "dust0" not in names
