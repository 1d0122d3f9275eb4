"""The SVG, in an XML parser and in a real browser."""

import xml.etree.ElementTree as ElementTree

import pytest

from stallwatch.cli.flames.svg import draw, graph_of
from stallwatch.util.profiles import fold_jobs
from support.browser import seen
from support.marks import needs
from support.samples import profile

HOSTILE = ']]></script><b x="1">&\x1b'
FOLDED = {"job;read;copy": 500, "job;read;read;lock": 250, "job;write": 150, f"{HOSTILE};[user]": 100}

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
    page.write_text(draw(graph_of(FOLDED), "test").replace("</svg>", DRIVER))
    assert seen(page) == [590, 787, 0, "Matched: 75.0%", 177]
