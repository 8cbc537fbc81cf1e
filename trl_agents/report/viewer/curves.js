// One small chart for each curve. Its caption reads out the point under the pointer.

function drawCurve({ title, unit, points }) {
  const [width, height, left, top, bottom] = [260, 110, 44, 8, 20];
  const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]));
  const [first, last] = [xs[0], xs.at(-1)];
  const isRate = /success|score|Malformed/i.test(title) && Math.min(...ys) >= 0 && Math.max(...ys) <= 1;
  const [low, high] = isRate ? [0, 1] : [Math.min(0, ...ys), Math.max(0, ...ys)];
  const x = (value) => left + ((value - first) / (last - first || 1)) * (width - left - 4);
  const y = (value) => height - bottom - ((value - low) / (high - low || 1)) * (height - top - bottom);

  const reading = element("span", { class: "quiet" });
  const read = ([at, value]) => (reading.textContent = `${brief(value)} at ${at}`);
  const follow = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const distance = (point) => Math.abs(x(point[0]) - ((event.clientX - box.left) / box.width) * width);
    read(points.reduce((best, point) => (distance(point) < distance(best) ? point : best)));
  };
  read(points.at(-1));
  const label = (text, at, anchor) => shape("text", { x: at[0], y: at[1], "text-anchor": anchor }, String(text));
  const chart = shape(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title, onpointermove: follow },
    [low, high].map((value) => [
      shape("line", { x1: left, x2: width - 4, y1: y(value), y2: y(value) }),
      label(brief(value).length > 6 ? value.toExponential(0) : brief(value), [left - 4, y(value) + 4], "end"),
    ]),
    label(first, [left, height - 5], "start"),
    label(unit, [(left + width) / 2, height - 5], "middle"),
    label(last, [width - 4, height - 5], "end"),
    shape("polyline", { points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }),
  );
  return element("figure", {}, element("figcaption", {}, element("b", {}, title), reading), chart);
}
