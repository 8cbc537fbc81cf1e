// A group as branching paths. A state is one pill for as long as episodes share their history.

const stateName = (seen) => (seen >= 26 ? stateName(Math.floor(seen / 26) - 1) : "") + String.fromCharCode(65 + (seen % 26));

// Episodes that differ in nothing that is drawn share a lane. Lanes are sorted so that shared histories are neighbours.
function lanesOf(group, isWanted) {
  const lanes = new Map();
  for (const episode of group.episodes.filter(isWanted)) {
    const key = JSON.stringify([episode.success, episode.score, episode.reward, episode.imputed, episode.steps.map((s) => [s.node, s.action, s.reward, s.next, s.malformed, s.target])]);
    lanes.set(key, [...(lanes.get(key) ?? []), episode]);
  }
  return [...lanes.values()].sort(([a], [b]) => {
    const parting = a.steps.findIndex((step, t) => step.node !== b.steps[t]?.node);
    return parting < 0 ? a.steps.length - b.steps.length : a.steps[parting].node - (b.steps[parting]?.node ?? -1);
  });
}

// A strip is one line under each action: a label, and for a step its text and how strongly to tint it.
function creditStrips(group, methods, term) {
  const steps = group.episodes.flatMap((episode) => episode.steps);
  return methods.map(({ label, place }) => {
    const largest = steps.reduce((most, step) => Math.max(most, Math.abs(step.credit[place][term])), 1e-3);
    return { label, of: (step) => [signed(step.credit[place][term]), step.credit[place][term] / largest] };
  });
}

function probabilityStrips() {
  const taken = (step, name) => step[name]?.[step.actions.indexOf(step.action)];
  const change = (name) => (step) => {
    const difference = taken(step, name) - taken(step, "action_probs");
    return Number.isNaN(difference) ? ["none", 0] : [`${fixed(taken(step, name))} (${signed(difference)})`, difference];
  };
  return [
    { label: "before", of: (step) => [fixed(taken(step, "action_probs") ?? 0), 0] },
    { label: "feedback", of: change("feedback_probs") },
    { label: "target", of: change("target") },
  ];
}

function endingOf(episode) {
  if (episode.success) return "✓ success";
  if (!episode.terminated) return "… cut off";
  return episode.success === false ? "✕ failure" : "■ end";
}

function drawPaths(lanes, strips, select) {
  const cells = [];
  const at = (row, column, span = 1) => `grid-area: ${row + 2} / ${column + 1} / span ${span}`;
  const longest = lanes.reduce((most, [episode]) => Math.max(most, episode.steps.length), 0);
  for (let t = 0; t < longest; t += 1) cells.push(element("div", { class: "number", style: at(-1, 2 * t + 2) }, `step ${t}`));
  lanes.forEach((lane, row) => {
    const [episode] = lane;
    const names = lane.map(({ name }) => name).join(", ");
    const about = element(
      "div",
      { title: `Episodes: ${names}` },
      element("b", {}, lane.length > 1 ? `${lane.length} episodes` : `episode ${names}`),
      [endingOf(episode), `reward ${episode.reward === null ? "unknown" : brief(episode.reward)}`].map((line) => element("div", {}, line)),
      episode.score !== null && element("div", {}, `score ${brief(episode.score)}`),
    );
    const labels = element("div", { class: "quiet" }, strips.map(({ label }) => element("div", {}, label)));
    cells.push(element("div", { class: "lane", style: at(row, 0) }, about, labels));

    episode.steps.forEach((step, t) => {
      const shares = (other) => other?.[0].steps[t]?.node === step.node;
      if (!shares(lanes[row - 1])) {
        const attributes = { class: "state", style: at(row, 2 * t + 1, lanes.filter(shares).length), "data-node": step.node };
        cells.push(element("div", { ...attributes, title: clipped(step.observation, 400) }, stateName(step.seen)));
      }
      const lines = strips.map(({ of }) => of(step)).map(([text, share]) => element("span", { style: tint(share) }, text));
      const attributes = { class: "step", type: "button", tabindex: -1, title: step.label, "data-at": `${row}:${t}`, onclick: () => select(row, t) };
      const button = element("button", attributes, element("span", {}, step.malformed ? "⚠ " : "", clipped(step.label, 90)), lines);
      cells.push(element("div", { class: "edge", style: at(row, 2 * t + 2) }, button));
    });
    const end = { class: `end${episode.steps.length === longest ? " last" : ""}`, style: at(row, 2 * episode.steps.length + 1) };
    cells.push(element("div", { ...end, title: clipped(episode.end ?? "", 400) }, endingOf(episode)));
  });
  return cells;
}
