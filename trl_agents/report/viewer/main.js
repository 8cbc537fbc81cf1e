// The controls, and what is drawn when they change.

const run = dataOf("run");
let group, lanes, selected;
run.methods.forEach((method, place) => (method.place = place));
const shownMethods = () => run.methods.filter(({ shown }) => shown);

function select(row, t, member = 0) {
  const step = lanes[row]?.[member].steps[t];
  if (!step) return;
  selected = { row, t, member };
  const alikes = run.ricol ? [] : lookAlikes(group, step, run.methods[0]);
  const kinds = new Map(alikes.map(({ steps, weight, same }) => [steps[0].node, same ? "same" : weight ? "alike" : "apart"]));
  for (const pill of document.querySelectorAll(".state")) pill.className = `state ${kinds.get(Number(pill.dataset.node)) ?? ""}`;
  for (const button of document.querySelectorAll(".step")) button.setAttribute("aria-pressed", button.dataset.at === `${row}:${t}`);

  const options = lanes[row].map(({ name }, place) => element("option", { value: place }, `episode ${name}`));
  const episodes = element("select", { "aria-label": "Episode", onchange: () => select(row, t, Number(episodes.value)) }, options);
  episodes.value = member;
  const heading = element("h2", {}, `Step ${t}: ${clipped(step.label, 300)}, reward ${brief(step.reward)}`);
  const reasons = run.ricol ? feedbackOf(step) : creditOf(step, shownMethods(), alikes, goTo);
  byId("details").replaceChildren(element("header", {}, heading, episodes), reasons, textsOf(step));
}

function goTo(step) {
  const row = lanes.findIndex((lane) => lane.includes(step.episode));
  select(row, step.t, lanes[row].indexOf(step.episode));
  focusSelected();
}

const focusSelected = () => document.querySelector('.step[aria-pressed="true"]').focus();

function drawGroup() {
  byId("key").textContent = describeKey();
  const strips = run.ricol ? probabilityStrips() : creditStrips(group, shownMethods(), Number(byId("term").value));
  byId("paths").replaceChildren(...drawPaths(lanes, strips, select));
  select(selected.row, selected.t, selected.member);
}

function openGroup() {
  group = readGroup(dataOf(`group-${byId("groups").value}`));
  lanes = lanesOf(group);
  selected = { row: 0, t: 0, member: 0 };
  const differs = "The advantages that are stored with this group differ from those below, so other settings gave them.";
  byId("goal").replaceChildren();
  fill(byId("goal"), {}, [
    Boolean(group.goal) && [element("b", {}, "Goal: "), clipped(group.goal, 600)],
    group.storedDiffers && !run.ricol && element("span", { class: "note", style: "display: block" }, differs),
  ]);
  byId("scroller").scrollTo(0, 0);
  drawGroup();
}

function describeGroup({ name, rollout, task, episodes, successes }) {
  const outcome = successes === null ? counted(episodes, "episode") : `${successes} of ${episodes} succeeded`;
  return [name, rollout !== null && `rollout ${rollout}`, outcome, task].filter(Boolean).join(" · ");
}

function describeKey() {
  const states = "A pill is a state, and spans the episodes that share its history. States with one letter have the same observation.";
  if (run.ricol) return `${states} Under each action is its probability: as it was played, with the feedback in the prompt, and in the target.`;
  const [shadow] = run.methods;
  const stored = run.methods.find(({ method }) => method === run.storedMethod);
  const scaled = shownMethods().filter(({ scale_rewards }) => scale_rewards === "group").map(({ label }) => label);
  return [
    states,
    "For the selected step, its own state is filled, those that SHADOW averages it with are ringed, and those kept apart are dashed.",
    `γ ${shadow.gamma}, λ ${shadow.gae_lambda}, K ${shadow.dca_weight}${shadow.separate_states ? "" : ", no DIS"}.`,
    scaled.length > 0 && `Divided by the standard deviation: ${scaled.join(", ")}.`,
    stored && `The stored advantages are ${stored.label}'s.`,
  ].filter(Boolean).join(" ");
}

const root = document.documentElement.dataset;
root.theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
byId("theme").onclick = () => (root.theme = root.theme === "dark" ? "light" : "dark");

byId("totals").textContent = Object.entries(run.totals).map(([name, count]) => counted(count, name.slice(0, -1))).join(" · ");
byId("notes").append(...run.notes.map((note) => element("p", { class: "note" }, note.replaceAll("`", ""))));
byId("curves").append(...run.curves.map(drawCurve));
byId("term-choice").hidden = run.ricol;
for (const method of run.ricol ? [] : run.methods) {
  const box = element("input", { type: "checkbox", onchange: () => ((method.shown = box.checked), drawGroup()) });
  box.checked = method.shown;
  byId("methods").append(element("label", {}, box, method.label));
}
fill(byId("legend"), {}, [
  element("span", { class: "swatch", style: tint(-1) }, "− made less likely"),
  element("span", { class: "swatch", style: tint(1) }, "+ made more likely"),
]);
byId("groups").append(...run.groups.map((entry, place) => element("option", { value: place }, describeGroup(entry))));
byId("groups").value = Math.max(run.groups.findIndex(({ mixed }) => mixed), 0);
byId("groups").onchange = openGroup;
byId("term").onchange = drawGroup;
byId("paths").onkeydown = (event) => {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!move) return;
  event.preventDefault();
  select(selected.row + move[0], selected.t + move[1]);
  focusSelected();
};
openGroup();
