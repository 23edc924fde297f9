"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const parts = [data, ...data.otherParts];
const PART_NAMES = { encoder: "Encoder", decoder: "Decoder", cross: "Cross-attention" };
const dark = matchMedia("(prefers-color-scheme: dark)");
const THUMBNAIL_PIXELS = 48;
const MOST_AXIS_LABELS = 36;
const LABEL_CHARACTERS = 12;

// Of the part of the model that is shown. The keys differ from the tokens in cross-attention.
let tokens, keys, size, heads, spans, keySpans, chosen, query;
let palette = [];

// Text only ever enters the page as textContent.
function add(parent, tag, textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent }));
}

const nameOf = (head) => `Layer ${head.layer}, head ${head.head}`;
const weightOf = (level) => (level / 255) ** 2;
const labelOf = (list, index) => `${JSON.stringify(list[index])} (${index})`;

// One hue, from the page's colour to the farthest from it: lightness alone carries the weight.
function makePalette() {
  const stops = dark.matches
    ? [[16, 20, 24], [30, 100, 180], [205, 235, 255]]
    : [[255, 255, 255], [100, 165, 220], [6, 36, 96]];
  return Array.from({ length: 256 }, (_, level) => {
    const [from, to] = level < 128 ? stops : stops.slice(1);
    const share = (level % 128) / 127;
    return from.map((start, channel) => Math.round(start + (to[channel] - start) * share));
  });
}

function paint(canvas, levels, width, height) {
  Object.assign(canvas, { width, height });
  const image = new ImageData(width, height);
  image.data.fill(255);
  levels.forEach((level, i) => image.data.set(palette[level], 4 * i));
  canvas.getContext("2d").putImageData(image, 0, 0);
}

// A thumbnail's pixel shows the largest weight under it, so that thin lines survive.
function drawHead(canvas, head, mostPixels) {
  const [width, height] = [keys.length, size].map((count) => Math.min(count, mostPixels));
  const levels = new Uint8Array(width * height);
  const columnOf = keys.map((_, j) => Math.floor((j * width) / keys.length));
  for (let i = 0; i < size; i++) {
    const start = Math.floor((i * height) / size) * width;
    for (let j = 0; j < keys.length; j++) {
      const at = start + columnOf[j];
      levels[at] = Math.max(levels[at], head.levels.charCodeAt(i * keys.length + j));
    }
  }
  paint(canvas, levels, width, height);
}

function showQuery(index) {
  query = Math.max(0, Math.min(size - 1, index));
  const row = keys.map((_, key) => chosen.levels.charCodeAt(query * keys.length + key));
  keySpans.forEach((span, key) => {
    const [red, green, blue] = palette[row[key]];
    span.style.backgroundColor = `rgb(${red} ${green} ${blue})`;
    span.style.color = 0.2126 * red + 0.7152 * green + 0.0722 * blue > 118 ? "#000" : "#fff";
  });
  spans.forEach((span, i) => {
    span.classList.toggle("query", i === query);
    span.tabIndex = i === query ? 0 : -1;
  });
  const strongest = [...row.keys()]
    .filter((key) => weightOf(row[key]) >= 0.005)
    .sort((a, b) => row[b] - row[a])
    .slice(0, 4)
    .map((key) => `${labelOf(keys, key)} ${weightOf(row[key]).toFixed(2)}`);
  byId("reading").textContent =
    `${labelOf(tokens, query)} attends to ${strongest.join(", ") || "every token a little"}`;
  Object.assign(byId("row").style, { top: `${(100 * query) / size}%`, height: `${100 / size}%` });
}

function choose(head) {
  chosen = head;
  byId("chosen").textContent = nameOf(head);
  for (const each of heads) {
    each.button.setAttribute("aria-pressed", each === head);
    each.row.classList.toggle("chosen", each === head);
  }
  drawHead(byId("heat"), head, Infinity);
  showQuery(query);
}

function drawAll() {
  palette = makePalette();
  paint(byId("scale"), [...palette.keys()], 256, 1);
  for (const head of heads) {
    drawHead(head.button.firstChild, head, THUMBNAIL_PIXELS);
  }
  choose(chosen);
}

function buildOverview(headsPerLayer) {
  const overview = byId("overview");
  overview.style.gridTemplateColumns = `1.4rem repeat(${headsPerLayer}, minmax(0, 6rem))`;
  for (let column = -1; column < headsPerLayer; column++) {
    add(overview, "span", column < 0 ? "" : column);
  }
  for (const head of heads) {
    if (head.head === 0) add(overview, "span", head.layer);
    head.button = add(overview, "button");
    head.button.title = nameOf(head);
    head.button.onclick = () => choose(head);
    add(head.button, "canvas");
  }
}

function buildText() {
  byId("text").onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, Home: -size, End: size }[event.key];
    if (step === undefined) return;
    event.preventDefault();
    showQuery(query + step);
    spans[query].focus();
  };
  byId("heat").onpointermove = (event) =>
    showQuery(Math.floor((event.offsetY / event.target.clientHeight) * size));
  const written = write(byId("text"), tokens);
  written.forEach((span, index) => (span.onpointerenter = span.onfocus = () => showQuery(index)));
  return written;
}

// Words that bring no blanks of their own, as BERT's do not, get a gap.
function write(parent, list) {
  const needsGaps = list.some((token) => [...token].length > 1) && !list.join("").includes(" ");
  return list.map((token) => {
    const span = add(parent, "span", (token || "…").replaceAll("\n", "↵\n"));
    span.style.marginRight = needsGaps ? "0.3em" : "";
    return span;
  });
}

// Of many tokens, every few get a label.
function buildAxis(axis, list) {
  const every = Math.ceil(Math.max(size, keys.length) / MOST_AXIS_LABELS);
  list.forEach((token, index) => {
    const visible = token.trim() || token.replaceAll(" ", "·").replaceAll("\n", "↵");
    const label = [...visible.replaceAll("\n", "↵")].slice(0, LABEL_CHARACTERS).join("");
    add(axis, "span", index % every === 0 ? label : "");
  });
}

function buildTable() {
  const columns = [
    ["Layer", "layer", 0],
    ["Head", "head", 0],
    ["Entropy", "entropy", 2],
    ["Mean distance", "distance", 1],
    ["Induction", "induction", 2],
    ["Previous token", "previousToken", 2],
    ["Loss change when off", "lossChange", 4],
  ].filter(([, field]) => field in heads[0]);
  const body = document.querySelector("tbody");
  for (const head of heads) {
    head.row = add(body, "tr");
    head.row.onclick = () => choose(head);
    for (const [, field, decimals] of columns) {
      add(head.row, "td", head[field]?.toFixed(decimals).replace(/^-(?=[0.]*$)/, ""));
    }
  }
  for (const [label, field] of columns) {
    const heading = add(document.querySelector("thead tr"), "th");
    add(heading, "button", label).onclick = () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      document.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      body.append(...[...heads].sort((a, b) => sign * (a[field] - b[field])).map((head) => head.row));
    };
  }
}

function showPart(part) {
  ({ tokens, heads } = part);
  keys = part.keyTokens ?? tokens;
  size = tokens.length;
  chosen = heads.reduce((best, head) => (head.lossChange > best.lossChange ? head : best));
  query = size - 1;
  for (const each of document.querySelectorAll("#overview, .tokens, .axis, thead tr, tbody")) {
    each.replaceChildren();
  }
  for (const each of parts) each.button?.setAttribute("aria-pressed", each === part);
  byId("summary").textContent =
    `${size} tokens${part.keyTokens ? ` attend to ${keys.length} others` : ""}, ${heads.length} heads.` +
    ("loss" in part ? ` The loss with every head on is ${part.loss?.toFixed(4)}.` : "");
  spans = buildText();
  keySpans = part.keyTokens ? write(byId("keys"), keys) : spans;
  buildAxis(byId("across"), keys);
  buildAxis(byId("down"), tokens);
  buildOverview(part.headsPerLayer);
  buildTable();
  drawAll();
}

document.title = byId("title").textContent = data.title;
for (const part of parts) {
  for (const head of part.heads) head.levels = atob(head.levels);
  if (parts.length > 1) {
    part.button = add(byId("parts"), "button", PART_NAMES[part.part]);
    part.button.onclick = () => showPart(part);
  }
}
showPart(data);
dark.onchange = drawAll;
