// The map: an island for each first code, and a dot for each item. The arrow keys go from island to island.

const [canvas, tip] = ["map", "tip"].map(byId);
const { size, centres, radii, points } = data.map;
const islands = new Map(data.map.codes.map((code, n) => [code, { code, x: centres[0][n], y: centres[1][n], radius: radii[n] }]));
const MARGIN = 12;
const MAP_LABELS = 32;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
let cursor = null; // the island that the keyboard is on

function colour(code, alpha = 1) {
  const island = islands.get(code);
  if (!island) return "gray";
  const hue = (Math.atan2(island.y / size[1] - 0.5, island.x / size[0] - 0.5) * 180) / Math.PI + ((code * 37) % 44);
  return `hsl(${hue} 62% ${44 + ((code * 7) % 14)}% / ${alpha})`;
}

function frame() {
  const scale = Math.min((canvas.clientWidth - 2 * MARGIN) / size[0], (canvas.clientHeight - 2 * MARGIN) / size[1]);
  return { scale, left: (canvas.clientWidth - scale * size[0]) / 2, top: (canvas.clientHeight - scale * size[1]) / 2 };
}

// A search dims all but its matches, and the chosen node's island has a ring.
function drawMap() {
  const [ratio, { scale, left, top }] = [window.devicePixelRatio, frame()];
  if (scale <= 0) return;
  [canvas.width, canvas.height] = [canvas.clientWidth * ratio, canvas.clientHeight * ratio];
  const [pen, style] = [canvas.getContext("2d"), getComputedStyle(document.body)];
  pen.setTransform(ratio, 0, 0, ratio, left * ratio, top * ratio);
  const circle = (x, y, radius) => {
    pen.beginPath();
    pen.arc(x * scale, y * scale, radius, 0, 2 * Math.PI);
  };
  const disc = (x, y, radius, fill) => {
    circle(x, y, radius);
    pen.fillStyle = fill;
    pen.fill();
  };
  const lit = new Set(found?.nodes.map((node) => codesOf(node)[0]));
  for (const { code, x, y, radius } of islands.values()) disc(x, y, radius * scale + 1.5, colour(code, lit.has(code) ? 0.5 : 0.13));
  const dot = Math.min(4, (scale * 210) / Math.sqrt(points[0].length));
  data.map.items.forEach((item, n) => {
    const matches = found?.items.has(item);
    disc(points[0][n], points[1][n], matches ? dot + 1.5 : dot, colour(data.codes[0][item], !found || matches ? 0.9 : 0.15));
  });
  const ringed = [chosen === undefined || isGone(chosen) ? null : islands.get(codesOf(chosen)[0]), cursor].filter(Boolean);
  drawLabels(pen, scale, style, ringed);
  Object.assign(pen, { strokeStyle: style.color, lineWidth: 2 });
  for (const { x, y, radius } of ringed) {
    circle(x, y, radius * scale + 4);
    pen.stroke();
  }
  const place = data.map.items.indexOf(chosen);
  if (place >= 0) disc(points[0][place], points[1][place], dot + 2.5, style.color);
}

// The best-named islands get a label, where it covers no other label and no small ring.
function drawLabels(pen, scale, style, ringed) {
  Object.assign(pen, { font: `600 11px ${style.fontFamily}`, textAlign: "center", textBaseline: "middle", lineJoin: "round", lineWidth: 4 });
  Object.assign(pen, { strokeStyle: style.getPropertyValue("--card"), fillStyle: style.color });
  const worth = ({ code, radius }) => naming(firsts.get(code)).strength * radius;
  const rings = ringed.map(({ x, y, radius }) => ({ x: x * scale, y: y * scale, half: radius * scale }));
  const placed = rings.filter(({ half }) => half < 30);
  const most = Math.min(MAP_LABELS, canvas.clientWidth / 24);
  for (const island of [...islands.values()].sort((a, b) => worth(b) - worth(a))) {
    const { parts } = naming(firsts.get(island.code));
    const fitting = [2, 1].map((count) => parts.slice(0, count).join(" · ")).find((each) => each.length <= 24);
    const text = fitting ?? `${parts[0].slice(0, 23)}…`;
    const half = pen.measureText(text).width / 2;
    const [x, y] = [Math.min(Math.max(island.x * scale, half), size[0] * scale - half), island.y * scale];
    const clashes = (other) => other.text === text || (Math.abs(other.x - x) < other.half + half + 10 && Math.abs(other.y - y) < 22);
    if (!text || placed.some(clashes)) continue;
    pen.strokeText(text, x, y);
    pen.fillText(text, x, y);
    if (placed.push({ x, y, half, text }) >= most) break;
  }
}

// The item nearest the pointer, if it is over an island or within a fingertip of one.
function pointedAt(event) {
  const { scale, left, top } = frame();
  const [x, y] = [(event.offsetX - left) / scale, (event.offsetY - top) / scale];
  let [nearest, least] = [0, Infinity];
  points[0].forEach((across, n) => {
    const distance = Math.hypot(across - x, points[1][n] - y);
    if (distance < least) [nearest, least] = [data.map.items[n], distance];
  });
  const island = islands.get(data.codes[0][nearest]);
  return Math.hypot(island.x - x, island.y - y) <= island.radius + 12 / scale ? nearest : null;
}

// The tip stays inside the map, on the side of the point that has more room.
function showTip(x, y, heading, codes) {
  const branch = firsts.get(codes[0]);
  const about = [...naming(branch).parts, plural(branch.count, "item")].join(" · ");
  tip.replaceChildren(make("b", "", heading), idElement(codes), make("span", "faint", about));
  Object.assign(tip.style, { left: 0, top: 0 });
  tip.hidden = false;
  const beside = (at, own, room) => `${Math.max(Math.min(at > room / 2 ? at - own - 14 : at + 14, room - own), 0)}px`;
  Object.assign(tip.style, { left: beside(x, tip.offsetWidth, canvas.clientWidth), top: beside(y, tip.offsetHeight, canvas.clientHeight) });
}

function moveCursor(island) {
  [cursor, tip.hidden] = [island, true];
  if (island) {
    const [{ scale, left, top }, branch] = [frame(), firsts.get(island.code)];
    showTip(left + island.x * scale, top + island.y * scale, naming(branch).example || data.keys[branch.start], branch.codes);
    byId("cursor").textContent = [...tip.children].map((part) => part.textContent).join(", ");
  }
  drawMap();
}

// The island nearest to `from` in a direction. A step aside counts double.
function nextIsland(from, [dx, dy]) {
  const ahead = (island) => (island.x - from.x) * dx + (island.y - from.y) * dy;
  const cost = (island) => ahead(island) + 2 * Math.abs((island.x - from.x) * dy + (island.y - from.y) * dx);
  return [...islands.values()].filter((island) => ahead(island) > 0).sort((a, b) => cost(a) - cost(b))[0] ?? from;
}

const startingIsland = () =>
  (chosen !== undefined && islands.get(codesOf(chosen)[0])) || [...islands.values()].sort((a, b) => b.radius - a.radius)[0];

canvas.addEventListener("pointermove", (event) => {
  const item = event.pointerType === "touch" ? null : pointedAt(event);
  tip.hidden = true;
  canvas.style.cursor = item === null ? "" : "pointer";
  if (item !== null) showTip(event.offsetX, event.offsetY, titleOf(item) || data.keys[item], codesOf(item));
});
canvas.addEventListener("pointerleave", () => (tip.hidden = true));
canvas.addEventListener("click", (event) => {
  const item = pointedAt(event);
  tip.hidden = true;
  if (item !== null) choose(found?.items.has(item) ? item : shown(firsts.get(data.codes[0][item])));
});
canvas.addEventListener("focus", () => canvas.matches(":focus-visible") && moveCursor(startingIsland()));
canvas.addEventListener("blur", () => moveCursor(null));
canvas.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (event.key in DIRECTIONS) moveCursor(nextIsland(cursor ?? startingIsland(), DIRECTIONS[event.key]));
  else if (cursor && ["Enter", " "].includes(event.key)) choose(shown(firsts.get(cursor.code)));
  else return;
  event.preventDefault();
});
window.addEventListener("resize", drawMap);
window.matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawMap);
