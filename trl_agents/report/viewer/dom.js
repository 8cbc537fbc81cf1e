// Elements are built from nodes and strings, never from HTML, so that no text of an episode can become markup.

const byId = (id) => document.getElementById(id);
const dataOf = (id) => JSON.parse(byId(id).textContent);

// Children may be nested lists, in which null, undefined and false are skipped.
function setChildren(node, ...children) {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) fragment.append(child);
  }
  node.replaceChildren(fragment);
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  setChildren(node, children);
  return node;
}

function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svgElement(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function table(id, header, rows) {
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const body = rows.map((row) => line("td", row));
  return element("div", { class: "table" }, element("table", { id }, line("th", header), body));
}

const brief = (number) => String(Number(number.toPrecision(3)));
const fixed = (number) => (Math.abs(number) < 0.005 ? "0.00" : number.toFixed(2).replace("-", "−"));
const signed = (number) => (number >= 0.005 ? "+" : "") + fixed(number);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function commonPrefixLength(first, second) {
  let length = 0;
  while (length < first.length && first[length] === second[length]) length += 1;
  return length;
}

// The background for a share between -1 and 1. The square root keeps a small advantage visible beside a large one.
function tint(share) {
  const percent = Math.round(100 * Math.sqrt(Math.min(Math.abs(share), 1)));
  return `background: color-mix(in srgb, var(${share > 0 ? "--up" : "--down"}) ${percent}%, var(--panel))`;
}
