// Zoom and search for the flame graph of flame_svg.py. Names are only ever written as text.
"use strict";
const svg = document.documentElement;
const margin = Number(svg.dataset.margin);
const span = svg.viewBox.baseVal.width - 2 * margin;
const byId = (id) => document.getElementById(id);
const frames = [...document.querySelectorAll(".frame")].map((element) => ({
  element,
  name: element.dataset.name,
  start: Number(element.dataset.start),
  end: Number(element.dataset.start) + Number(element.dataset.weight),
  depth: Number(element.dataset.depth),
}));

function label(name, width) {
  const room = Math.floor((width - 6) / Number(svg.dataset.charWidth));
  return name.length <= room ? name : room > 3 ? name.slice(0, room - 2) + ".." : "";
}

function zoom(focus) {
  const scale = span / (focus.end - focus.start);
  for (const frame of frames) {
    const start = Math.max(frame.start, focus.start);
    const width = (Math.min(frame.end, focus.end) - start) * scale;
    frame.element.style.display = width > 0 ? "" : "none";
    if (width <= 0) continue;
    const [, rect, text] = frame.element.children;
    const x = margin + (start - focus.start) * scale;
    frame.element.style.opacity = frame.depth < focus.depth ? 0.55 : 1;
    rect.setAttribute("x", x);
    rect.setAttribute("width", width);
    text.setAttribute("x", x + 3);
    text.textContent = label(frame.name, width);
  }
}

function search(term) {
  let matched = 0;
  let reached = 0;
  // Frames come left to right, each before its callees, so a match inside a match is counted once.
  for (const frame of frames) {
    const hit = term !== "" && frame.name.toLowerCase().includes(term.toLowerCase());
    frame.element.classList.toggle("match", hit);
    if (hit && frame.start >= reached) {
      matched += frame.end - frame.start;
      reached = frame.end;
    }
  }
  byId("matched").textContent = term === "" ? " " : `Matched: ${((100 * matched) / frames[0].end).toFixed(1)}%`;
}

const ask = () => search(prompt("Find the frames whose name contains:") ?? "");
function reset() {
  zoom(frames[0]);
  search("");
}

for (const frame of frames) {
  frame.element.addEventListener("click", () => zoom(frame));
  frame.element.addEventListener("mouseover", () => (byId("details").textContent = frame.element.firstChild.textContent));
}
byId("search").addEventListener("click", ask);
byId("reset").addEventListener("click", reset);
window.addEventListener("keydown", (event) => {
  if (event.key === "Escape") reset();
  if (event.key === "/") {
    event.preventDefault();
    ask();
  }
});
