// The controls, and what is drawn when they change.

const run = dataOf("run");
const [shadow] = run.methods;
const asMade = { gae_lambda: shadow.gae_lambda, dca_weight: shadow.dca_weight };
let place, group, lanes, selected;
run.methods.forEach((method, number) => (method.place = number));
const shownMethods = () => run.methods.filter(({ shown }) => shown);
const isAsMade = () => Object.entries(asMade).every(([name, value]) => shadow[name] === value);

function select(row, t, member = 0) {
  const step = lanes[row]?.[member].steps[t];
  if (!step) return;
  selected = { row, t, member };
  const alikes = run.ricol ? [] : lookAlikes(group, step, shadow);
  const kinds = new Map(alikes.map(({ steps, weight, same }) => [steps[0].node, same ? "same" : weight ? "alike" : "apart"]));
  for (const pill of document.querySelectorAll(".state")) pill.className = `state ${kinds.get(Number(pill.dataset.node)) ?? ""}`;
  // The whole graph is one stop of the Tab key.
  for (const button of document.querySelectorAll(".step")) {
    button.setAttribute("aria-pressed", button.dataset.at === `${row}:${t}`);
    button.tabIndex = button.dataset.at === `${row}:${t}` ? 0 : -1;
  }

  const options = lanes[row].map(({ name }, number) => element("option", { value: number }, `episode ${name}`));
  const episodes = element("select", { "aria-label": "Episode", onchange: () => select(row, t, Number(episodes.value)) }, options);
  episodes.value = member;
  const heading = element("h2", {}, `Step ${t}: ${clipped(step.label, 300)}, reward ${brief(step.reward)}`);
  // A notebook's frame has no address of its own.
  const link = window === top && element("a", { id: "link", href: linkTo(place, step) }, "Link to this step");
  const reasons = run.ricol ? feedbackOf(step) : creditOf(step, shownMethods(), alikes, goTo);
  byId("details").replaceChildren(element("header", {}, heading, episodes, link), reasons, textsOf(step));
}

function pick(row, t) {
  select(row, t);
  byId("details").scrollTop = 0;
  document.querySelector("#credit, #probabilities").scrollIntoView({ block: "nearest" });
}

function placeOf(step) {
  const row = lanes.findIndex((lane) => lane.includes(step.episode));
  return { row, t: step.t, member: lanes[row].indexOf(step.episode) };
}

function goTo(step, inGroup = place) {
  if (!lanes.flat().includes(step.episode)) {
    [byId("search").value, byId("failed").checked] = ["", false];
    listGroups(inGroup);
  }
  const { row, t, member } = placeOf(step);
  select(row, t, member);
  focusSelected();
}

const focusSelected = () => document.querySelector('.step[aria-pressed="true"]').focus();

function drawGroup() {
  byId("legend").replaceChildren(...describeColours());
  byId("key").textContent = describeKey();
  if (!lanes.length) return;
  if (group.isRecomputed ||= !isAsMade()) recompute(group, shadow);
  const strips = run.ricol ? probabilityStrips() : creditStrips(group, shownMethods(), Number(byId("term").value));
  byId("paths").replaceChildren(...drawPaths(lanes, strips, pick));
  lanes.forEach((lane, row) =>
    lane[0].steps.forEach((_, t) => {
      if (lane.some(({ steps }) => isHit(steps[t]))) document.querySelector(`[data-at="${row}:${t}"]`).classList.add("hit");
    }),
  );
  select(selected.row, selected.t, selected.member);
}

function openGroup() {
  place = Number(byId("groups").value);
  group = groupAt(place);
  lanes = lanesOf(group, wantedIn(place));
  const hit = lanes.flat().flatMap(({ steps }) => steps).find(isHit);
  selected = hit ? placeOf(hit) : { row: 0, t: 0, member: 0 };
  const differs = "The advantages that are stored with this group differ from those below, so other settings gave them.";
  byId("goal").replaceChildren();
  fill(byId("goal"), {}, [
    Boolean(group.goal) && [element("b", {}, "Goal: "), clipped(group.goal, 600)],
    group.storedDiffers && !run.ricol && element("span", { class: "note", style: "display: block" }, differs),
  ]);
  drawGroup();
  const button = document.querySelector('.step[aria-pressed="true"]');
  byId("scroller").scrollTo(hit ? button.offsetLeft - 230 : 0, hit ? button.offsetTop - 40 : 0);
}

function listGroups(preferred) {
  const { places, episodes } = wantedGroups();
  byId("groups").replaceChildren(...places.map((value) => element("option", { value }, describeGroup(run.groups[value]))));
  byId("found").textContent = episodes === null ? "" : `${counted(episodes, "episode")} in ${counted(places.length, "group")}`;
  byId("panes").hidden = !places.length;
  lanes = [];
  if (!places.length) return;
  byId("groups").value = places.includes(preferred) ? preferred : places[0];
  openGroup();
}

function describeGroup({ name, rollout, task, episodes, successes }) {
  const outcome = successes === null ? counted(episodes, "episode") : `${successes} of ${episodes} succeeded`;
  return [name, rollout !== null && `rollout ${rollout}`, outcome, task && `task ${task}`].filter(Boolean).join(" · ");
}

function describeColours() {
  const isTerm = byId("term").value === "1";
  const isLone = group.episodes.length === 1 && run.storedMethod !== "ppo";
  let words = ["made less likely", "made more likely"];
  if (run.ricol) words = ["less likely than before", "more likely than before"];
  else if (isTerm || isLone) words = ["worse than its state promised", "better than its state promised"];
  else if (!run.storedMethod) words = words.map((text) => `would be ${text}`);
  return [-1, 1].map((sign, n) => element("span", { class: "swatch", style: tint(sign) }, `${sign < 0 ? "−" : "+"} ${words[n]}`));
}

function describeKey() {
  const states = "A pill is a state, and spans the episodes that share its history. States with one letter have the same observation. Arrow keys move between steps.";
  if (run.ricol) return `${states} Under each action is its probability: as it was played, with the feedback in the prompt, and in the target.`;
  const stored = run.methods.find(({ method }) => method === run.storedMethod);
  const scaled = shownMethods().filter(({ scale_rewards }) => scale_rewards === "group").map(({ label }) => label);
  return [
    group.episodes.length === 1 && "This group has one episode, so there is no other to compare it with, only its own steps.",
    states,
    "For the selected step, its own state is filled, those that SHADOW averages it with are ringed, and those kept apart are dashed.",
    `γ ${shadow.gamma}, λ ${shadow.gae_lambda}, K ${shadow.dca_weight}${shadow.separate_states ? "" : ", no DIS"}.`,
    scaled.length > 0 && `Divided by the standard deviation: ${scaled.join(", ")}.`,
    stored && `The stored advantages are ${stored.label}'s${stored !== shadow || isAsMade() ? "" : `, with λ ${asMade.gae_lambda} and K ${asMade.dca_weight}`}.`,
  ].filter(Boolean).join(" ");
}

function followLink() {
  const { place: linked, step } = linkedStep();
  if (step) goTo(step, linked);
  else if (location.hash) byId("found").textContent = "The linked step is not on this page.";
}

const root = document.documentElement.dataset;
root.theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
byId("theme").onclick = () => (root.theme = root.theme === "dark" ? "light" : "dark");

byId("totals").textContent = Object.entries(run.totals).map(([name, count]) => counted(count, name.slice(0, -1))).join(" · ");
byId("notes").append(...run.notes.map((note) => element("p", { class: "note" }, note.replaceAll("`", ""))));
for (const [title, stages] of run.results) {
  byId("results").append(element("span", {}, element("b", {}, `${title}: `), stages.map(([stage, value]) => `${fixed(value)} ${stage}`).join(", ")));
}
byId("curves").append(...run.curves.map(drawCurve));
byId("credit-controls").hidden = run.ricol;
for (const method of run.ricol ? [] : run.methods) {
  const box = element("input", { type: "checkbox", onchange: () => ((method.shown = box.checked), drawGroup()) });
  box.checked = method.shown;
  byId("methods").append(element("label", {}, box, method.label));
}
for (const name of Object.keys(asMade)) {
  const [slider, reading] = [byId(name), byId(`${name}-value`)];
  slider.max = Math.max(slider.max, shadow[name]);
  slider.value = reading.textContent = shadow[name];
  slider.oninput = () => ((reading.textContent = shadow[name] = Number(slider.value)), drawGroup());
}
byId("groups").onchange = openGroup;
byId("term").onchange = drawGroup;
byId("search").oninput = byId("failed").onchange = () => listGroups(place);
byId("paths").onkeydown = (event) => {
  const { row, t } = selected;
  const last = (lane) => (lanes[lane]?.[0].steps.length ?? 0) - 1;
  const beside = (lane) => [lane, Math.min(t, last(lane))];
  const moves = { ArrowUp: beside(row - 1), ArrowDown: beside(row + 1), ArrowLeft: [row, t - 1], ArrowRight: [row, t + 1] };
  const target = { ...moves, Home: [row, 0], End: [row, last(row)] }[event.key];
  if (!target || event.altKey || event.metaKey) return;
  event.preventDefault();
  select(...target);
  focusSelected();
};
onhashchange = followLink;
listGroups(run.groups.findIndex(({ mixed }) => mixed));
followLink();
