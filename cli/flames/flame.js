// Zoom and search for the graphs of svg.py, in a file of their own or in a page. Names are only ever written as text.
"use strict";

function enliven(svg) {
  const { margin, charWidth, labelWidth, row, rows, unlabelledRows } = Object.fromEntries(
    Object.entries(svg.dataset).map(([name, value]) => [name, Number(value)]),
  );
  const deeper = svg.querySelector(".deeper");
  const [openingHeight, openingFooter] = [svg.viewBox.baseVal.height, Number(deeper.getAttribute("y"))];
  const span = svg.viewBox.baseVal.width - 2 * margin;
  const frames = [...svg.querySelectorAll(".frame")].map((element) => ({
    element,
    name: element.dataset.name,
    start: Number(element.dataset.start),
    end: Number(element.dataset.start) + Number(element.dataset.weight),
    depth: Number(element.dataset.depth),
  }));
  let focus = frames[0];

  function label(name, width) {
    if (width < labelWidth) return "";
    const room = Math.floor((width - 6) / charWidth);
    const bare = name.replace(/^\[[^\]]*\] | \([^()]*\)$/g, "");
    const method = name.endsWith(")") ? bare.split(".").pop() : bare;
    return [name, bare, method].find((text) => text.length <= room) ?? method.slice(0, room - 1) + "\u2026";
  }

  // Shows the frames in focus, down to the last row that has a label or a match.
  function draw() {
    const scale = span / (focus.end - focus.start);
    const widthOf = (frame) => (Math.min(frame.end, focus.end) - Math.max(frame.start, focus.start)) * scale;
    const inFocus = frames.filter((frame) => widthOf(frame) > 0);
    const rowsOf = (some) => 1 + Math.max(...some.map((frame) => frame.depth));
    const telling = inFocus.filter((frame) => widthOf(frame) >= labelWidth || frame.element.matches(".match"));
    const shownRows = Math.min(rowsOf(inFocus), rowsOf(telling) + unlabelledRows);
    for (const frame of frames) {
      const width = widthOf(frame);
      frame.element.setAttribute("display", width > 0 && frame.depth < shownRows ? "inline" : "none");
      if (width <= 0) continue;
      const [, rect, text] = frame.element.children;
      const x = margin + Math.max(0, frame.start - focus.start) * scale;
      frame.element.style.opacity = frame.depth < focus.depth ? 0.55 : 1;
      rect.setAttribute("x", x);
      rect.setAttribute("width", width);
      text.setAttribute("x", x + 3);
      text.textContent = label(frame.name, width);
    }
    const grown = (shownRows - rows) * row;
    svg.setAttribute("height", openingHeight + grown);
    svg.viewBox.baseVal.height = openingHeight + grown;
    deeper.setAttribute("y", openingFooter + grown);
    deeper.setAttribute("display", shownRows < rowsOf(inFocus) ? "inline" : "none");
  }

  function zoom(frame) {
    focus = frame;
    draw();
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
    const share = ((100 * matched) / frames[0].end).toFixed(1);
    svg.querySelector(".matched").textContent = term === "" ? " " : `Matched: ${share}%`;
    draw();
  }

  const field = svg.closest("figure")?.querySelector("input");
  field?.parentElement.removeAttribute("hidden");
  const ask = () => search(prompt("Find the frames whose name contains:") ?? "");
  function reset() {
    focus = frames[0];
    search("");
    if (field) field.value = "";
  }

  for (const frame of frames) {
    frame.element.addEventListener("click", () => zoom(frame));
    frame.element.addEventListener("mouseover", () => {
      svg.querySelector(".details").textContent = frame.element.firstChild.textContent.slice(0, 145);
    });
  }
  field?.addEventListener("input", () => search(field.value));
  svg.querySelector(".search")?.addEventListener("click", ask);
  (svg.closest("figure") ?? svg).querySelector(".reset").addEventListener("click", reset);
  window.addEventListener("keydown", (event) => {
    if (event.key === "Escape") reset();
    if (event.key === "/" && !field) {
      event.preventDefault();
      ask();
    }
  });
}

document.querySelectorAll("svg.flame").forEach(enliven);
