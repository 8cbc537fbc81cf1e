// Elements are built from nodes and strings, never from HTML, so that no text of an episode can become markup.

const byId = (id) => document.getElementById(id);
const dataOf = (id) => JSON.parse(byId(id).textContent);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

const element = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function table(id, header, rows) {
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  return element("div", { class: "table" }, element("table", { id }, line("th", header), rows.map((row) => line("td", row))));
}

const brief = (number) => String(Number(number.toPrecision(3)));
const fixed = (number) => (Math.abs(number) < 0.005 ? "0.00" : number.toFixed(2).replace("-", "−"));
const signed = (number) => (number >= 0.005 ? "+" : "") + fixed(number);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

// The square root keeps a small advantage visible beside a large one.
function tint(share) {
  const percent = Math.round(100 * Math.sqrt(Math.min(Math.abs(share), 1)));
  return `background: color-mix(in srgb, var(${share > 0 ? "--up" : "--down"}) ${percent}%, var(--panel))`;
}
