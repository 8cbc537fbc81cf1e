// A group as branching paths. A state is one pill for as long as episodes share their history.

// A, B, ..., Z, AA, AB, ...
function stateName(seen) {
  const prefix = seen >= 26 ? stateName(Math.floor(seen / 26) - 1) : "";
  return prefix + String.fromCharCode(65 + (seen % 26));
}

// Whether it is an outside agent's call that continues no earlier one, as the first call of a sub-agent does.
const beginsChain = (step) => step.t > 0 && "successor" in step && !step.episode.steps.some((one) => one.following === step);

// A lane is a row of the graph: a list of episodes that would be drawn alike. Lanes with a shared history are adjacent.
function lanesOf(episodes, passes) {
  const lanes = new Map();
  for (const episode of episodes) {
    episode.drawingKey ??= drawingKey(episode);
    const key = `${passes(episode)} ${episode.drawingKey}`;
    if (!lanes.has(key)) lanes.set(key, []);
    lanes.get(key).push(episode);
  }
  return [...lanes.values()].sort((a, b) => compareHistories(a[0].steps, b[0].steps));
}

function drawingKey(episode) {
  // Computed credit follows from the other fields. Stored credit need not.
  const stored = run.methods.filter(({ isStored }) => isStored);
  const steps = episode.steps.map((step) => {
    const credit = stored.map(({ index }) => step.credit[index]);
    return [step.node, step.action, step.reward, step.next, step.malformed, step.target, credit];
  });
  return JSON.stringify([episode.success, episode.score, episode.reward, episode.imputed, steps]);
}

function compareHistories(first, second) {
  const fork = first.findIndex((step, t) => step.node !== second[t]?.node);
  return fork < 0 ? first.length - second.length : first[fork].node - (second[fork]?.node ?? -1);
}

// A strip is one line under each action. `cellOf(step)` gives its text, and its tint between -1 and 1.
function creditStrips(group, methods, term) {
  const steps = group.episodes.flatMap((episode) => episode.steps);
  return methods.map(({ label, index, hasTerms }) => {
    if (term !== "advantage" && !hasTerms) return { label, cellOf: () => ({ text: "none", share: 0 }) };
    const figure = (step) => step.credit[index][term];
    const largest = steps.reduce((most, step) => Math.max(most, Math.abs(figure(step))), 1e-3);
    return { label, cellOf: (step) => ({ text: signed(figure(step)), share: figure(step) / largest }) };
  });
}

function probabilityStrips() {
  const probability = (step, name) => step[name]?.[step.actions.indexOf(step.action)];
  const changeIn = (name) => (step) => {
    const change = probability(step, name) - probability(step, "action_probs");
    if (Number.isNaN(change)) return { text: "none", share: 0 };
    return { text: `${fixed(probability(step, name))} (${signed(change)})`, share: change };
  };
  return [
    { label: "before", cellOf: (step) => ({ text: fixed(probability(step, "action_probs") ?? 0), share: 0 }) },
    { label: "feedback", cellOf: changeIn("feedback_probs") },
    { label: "target", cellOf: changeIn("target") },
  ];
}

function endingOf(episode) {
  if (episode.success) return "✓ success";
  if (!episode.terminated) return "… cut off";
  return episode.success === false ? "✕ failure" : "■ end";
}

// The grid's first row has the step numbers, and its first column the lanes' headers. States and actions alternate.
const gridArea = (row, column, rowSpan = 1) => `grid-area: ${row + 2} / ${column + 1} / span ${rowSpan}`;

function drawLaneHeader(lane, row, strips, found) {
  const episode = lane[0];
  const names = lane.map(({ name }) => name).join(", ");
  const about = element(
    "div",
    { title: `Episodes: ${names}` },
    element("b", {}, lane.length > 1 ? `${lane.length} episodes` : `episode ${names}`),
    element("div", {}, endingOf(episode)),
    element("div", {}, `reward ${episode.reward === null ? "unknown" : brief(episode.reward)}`),
    episode.score !== null && element("div", {}, `score ${brief(episode.score)}`),
    !found.passes(episode) && element("i", { title: "A link opened it, although the search or filter hides it." }, "not a match"),
  );
  const labels = strips.map(({ label }) => element("div", { title: label }, label));
  return element("div", { class: "lane", style: gridArea(row, 0) }, about, element("div", { class: "quiet" }, labels));
}

function drawAction(lane, row, t, { strips, found, onSelect }) {
  const step = lane[0].steps[t];
  const isHit = lane.some(({ steps }) => hitIn(steps[t], found.pattern));
  // Shortening can cut a word into one that matches.
  const label = matches(step.action, found.pattern) ? highlighted(labelOf(step), found.pattern) : labelOf(step);
  const cells = strips.map(({ cellOf }) => cellOf(step));
  const attributes = {
    class: isHit ? "step hit" : "step",
    type: "button",
    title: clipped(step.action, 1000),
    "data-at": `${row}:${t}`,
    onclick: () => onSelect(row, t),
  };
  const button = element(
    "button",
    attributes,
    element("span", {}, step.malformed && "⚠ ", label),
    cells.map(({ text, share }) => element("span", { style: tint(share) }, text)),
  );
  return element("div", { class: "edge", style: gridArea(row, 2 * t + 2) }, button);
}

function drawPaths(lanes, { strips, found, onSelect }) {
  const cells = [element("div", { class: "corner", style: gridArea(-1, 0) })];
  const longest = lanes.reduce((most, lane) => Math.max(most, lane[0].steps.length), 0);
  for (let t = 0; t < longest; t += 1) {
    cells.push(element("div", { class: "number", style: gridArea(-1, 2 * t + 2) }, `step ${t}`));
  }
  lanes.forEach((lane, row) => {
    const { steps, end } = lane[0];
    cells.push(drawLaneHeader(lane, row, strips, found));
    steps.forEach((step, t) => {
      const sharesHistory = (other) => other?.[0].steps[t]?.path === step.path;
      if (!sharesHistory(lanes[row - 1])) {
        const style = gridArea(row, 2 * t + 1, lanes.filter(sharesHistory).length);
        const attributes = { class: "state", style, "data-node": step.node, title: clipped(step.observation, 400) };
        const frame = step.images.slice(0, 1).map(([, src]) => element("img", { src, alt: "" }));
        cells.push(element("div", attributes, frame, beginsChain(step) && "↳", stateName(step.seen)));
      }
      cells.push(drawAction(lane, row, t, { strips, found, onSelect }));
    });
    const attributes = {
      class: steps.length === longest ? "end last" : "end",
      style: gridArea(row, 2 * steps.length + 1),
      title: clipped(end ?? "", 400),
    };
    cells.push(element("div", attributes, endingOf(lane[0])));
  });
  return cells;
}
