// One small chart for each curve. Its caption reads out the point under the pointer.

const CHART = { width: 260, height: 110, left: 44, right: 256, top: 8, bottom: 90 };

function drawCurve(curve) {
  const { width, height, left, right, top, bottom } = CHART;
  const points = curve.points.map(([at, value]) => ({ at, value }));
  const values = points.map(({ value }) => value);
  const first = points[0].at;
  const last = points.at(-1).at;
  const isRate = /success|score|Malformed/i.test(curve.title) && values.every((value) => value >= 0 && value <= 1);
  const low = Math.min(0, ...values);
  const high = isRate ? 1 : Math.max(0, ...values);
  const x = (at) => left + ((at - first) / (last - first || 1)) * (right - left);
  const y = (value) => bottom - ((value - low) / (high - low || 1)) * (bottom - top);

  const describe = ({ at, value }) => `${brief(value)} at ${at}`;
  const reading = element("span", { class: "quiet" }, describe(points.at(-1)));
  const readNearestPoint = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const pointer = ((event.clientX - box.left) / box.width) * width;
    const distance = (point) => Math.abs(x(point.at) - pointer);
    const nearest = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    reading.textContent = describe(nearest);
  };
  const gridLine = (value) => {
    const text = brief(value).length > 6 ? value.toExponential(0) : brief(value);
    return [
      svgElement("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      svgElement("text", { x: left - 4, y: y(value) + 4, "text-anchor": "end" }, text),
    ];
  };
  const axisLabel = (text, position, anchor) => svgElement("text", { x: position, y: height - 5, "text-anchor": anchor }, text);
  const chart = svgElement(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": curve.title, onpointermove: readNearestPoint },
    gridLine(low),
    gridLine(high),
    axisLabel(first, left, "start"),
    axisLabel(curve.unit, (left + width) / 2, "middle"),
    axisLabel(last, right, "end"),
    svgElement("polyline", { points: points.map(({ at, value }) => `${x(at)},${y(value)}`).join(" ") }),
  );
  return element("figure", {}, element("figcaption", {}, element("b", {}, curve.title), reading), chart);
}
