// The controls. Each one changes `view`, and the page and the address are then written from `view` alone.

let view = defaultView();
// What passes the search and the filter, and the rows of the graph.
let found;
let lanes = [];
// The episode that was last selected in each lane.
const laneChoices = new WeakMap();

const currentGroup = () => view.step?.episode.group;
const currentSettings = () => ({ ...shadow, gae_lambda: view.gae_lambda, dca_weight: view.dca_weight });
const rowOf = (step) => lanes.findIndex((lane) => lane.includes(step.episode));
const selectedButton = () => document.querySelector('.step[aria-pressed="true"]');

// Drawing

function drawPage() {
  drawGroupList();
  const group = currentGroup();
  const isDrawn = (episode) => found.passes(episode) || view.linkedEpisodes.includes(episode);
  lanes = group ? lanesOf(group.episodes.filter(isDrawn), found.passes) : [];
  drawGraph();
  if (group) scrollGraphToSelection();
}

function drawGroupList() {
  const current = currentGroup()?.index;
  const listed = [...run.groups.keys()].filter((index) => index === current || found.groups.includes(index));
  setChildren(byId("groups"), listed.map((value) => element("option", { value }, describeGroup(run.groups[value]))));
  byId("groups").value = current;
  const counts = `${counted(found.episodeCount, "episode")} in ${counted(found.groups.length, "group")}`;
  byId("found").textContent = found.isFiltered ? counts : "";
  byId("hits").hidden = !found.hits.length;
}

function drawControls() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  document.documentElement.dataset.theme = view.theme ?? systemTheme;
  // Assigning the same text would interrupt an input method's composition.
  if (byId("search").value !== view.search) byId("search").value = view.search;
  byId("failed").checked = view.failed;
  byId("term").value = view.term;
  for (const method of run.methods) byId(`method-${method.index}`).checked = view.methods.includes(method);
  for (const name of Object.keys(SLIDERS)) {
    byId(name).value = view[name];
    byId(`${name}-value`).textContent = view[name];
  }
}

function drawGraph() {
  drawControls();
  const group = currentGroup();
  byId("panes").hidden = !group;
  if (!group) return;
  recomputeCredit(group, currentSettings());
  const strips = run.ricol ? probabilityStrips() : creditStrips(group, view.methods, view.term);
  setChildren(byId("goal"), describeGoal(group, found.pattern));
  setChildren(byId("paths"), drawPaths(lanes, { strips, found, onSelect: clickStep }));
  setChildren(byId("legend"), describeColours(group, view));
  byId("key").textContent = describeKey(group, view);
  drawSelection();
}

function drawSelection() {
  const { step } = view;
  const row = rowOf(step);
  laneChoices.set(lanes[row], step.episode);
  const settings = currentSettings();
  const alikes = run.ricol ? [] : lookAlikes(step, settings);
  const kinds = new Map(alikes.map(({ steps, kind }) => [steps[0].node, kind]));
  for (const pill of document.querySelectorAll(".state")) {
    pill.className = `state ${kinds.get(Number(pill.dataset.node)) ?? ""}`;
  }
  for (const button of document.querySelectorAll(".step")) {
    const isSelected = button.dataset.at === `${row}:${step.t}`;
    button.setAttribute("aria-pressed", isSelected);
    // The whole graph is one stop of the Tab key.
    button.tabIndex = isSelected ? 0 : -1;
  }
  const hitNumber = found.hits.indexOf(step) + 1;
  byId("hit-count").textContent = hitNumber ? `hit ${hitNumber} of ${found.hits.length}` : counted(found.hits.length, "hit");

  byId("step-title").textContent = `Step ${step.t}: ${labelOf(step)}, reward ${brief(step.reward)}`;
  setChildren(byId("episodes"), lanes[row].map(({ name }, value) => element("option", { value }, `episode ${name}`)));
  byId("episodes").value = lanes[row].indexOf(step.episode);
  const isDrawn = (other) => rowOf(other) >= 0;
  const context = { pattern: found.pattern, methods: view.methods, settings, lookAlikes: alikes, isDrawn, onOpen: followLink };
  setChildren(byId("sections"), drawDetails(step, context));
  for (const box of document.querySelectorAll("pre, .goal")) {
    const mark = box.querySelector("mark");
    if (mark) box.scrollTop = mark.offsetTop - box.clientHeight / 2;
  }
}

// Scrolls only the graph, so that the control in use stays under the pointer.
function scrollGraphToSelection() {
  const scroller = byId("scroller");
  const button = selectedButton();
  const fitsAcross = button.offsetLeft + button.offsetWidth < scroller.clientWidth;
  const left = button.offsetLeft + button.offsetWidth / 2 - 0.6 * scroller.clientWidth;
  scroller.scrollTo(fitsAcross ? 0 : left, button.offsetTop - 30);
}

// `focus` alone does not scroll to an element that is partly visible.
function focusSelection() {
  selectedButton().focus({ preventScroll: true });
  selectedButton().scrollIntoView({ block: "nearest", inline: "nearest" });
}

// The address

// A jump gets its own history entry, so that Back undoes it.
function saveAddress({ isJump = false } = {}) {
  byId("ignored").hidden = true;
  if (!hasAddress) return;
  const address = addressOf(view);
  byId("link").href = address;
  if (address === location.hash) return;
  if (isJump) history.pushState(null, "", address);
  else history.replaceState(null, "", address);
}

function restoreAddress() {
  const address = readAddress(hasAddress ? location.hash : "");
  const linkedStep = address.view.step;
  view = address.view;
  found = findEpisodes(view);
  if (linkedStep) setStep(linkedStep);
  else openGroup(address.groupIndex ?? run.groups.findIndex(({ mixed }) => mixed));
  byId("ignored").hidden = !address.ignored.length;
  byId("ignored").textContent = `Not on this page, and so ignored: the link's ${address.ignored.join(", ")}.`;
  byId("link").href = addressOf(view);
  drawPage();
  if (linkedStep) focusSelection();
}

// Changing the view

// Selects any step on the page, even one that the search or the filter hides.
function setStep(step) {
  const { episode } = step;
  view.step = step;
  view.linkedEpisodes = view.linkedEpisodes.filter(({ group }) => group === episode.group);
  if (!found.passes(episode) && !view.linkedEpisodes.includes(episode)) view.linkedEpisodes.push(episode);
}

// Selects the group's first hit or first step. If the filter hides the group, the first one that passes is taken.
function openGroup(preferredIndex) {
  view.linkedEpisodes = [];
  view.step = null;
  if (!found.groups.length) return;
  const group = groupAt(found.groups.includes(preferredIndex) ? preferredIndex : found.groups[0]);
  const firstLane = lanesOf(group.episodes.filter(found.passes), found.passes)[0];
  view.step = found.hits.find((step) => step.episode.group === group) ?? firstLane[0].steps[0];
}

// A word that is half typed may match nothing, so the group to return to is kept here.
let lastGroupIndex;

function changeFilter() {
  const previous = view.step;
  lastGroupIndex = currentGroup()?.index ?? lastGroupIndex;
  view.search = byId("search").value;
  view.failed = byId("failed").checked;
  found = findEpisodes(view);
  openGroup(lastGroupIndex);
  const canStay = previous && (found.pattern ? found.hits.includes(previous) : found.passes(previous.episode));
  if (canStay) view.step = previous;
  drawPage();
  saveAddress();
}

function selectInLane(row, t) {
  const episode = laneChoices.get(lanes[row]) ?? lanes[row][0];
  const lastStep = episode.steps.length - 1;
  view.step = episode.steps[Math.max(0, Math.min(t, lastStep))];
  drawSelection();
}

function clickStep(row, t) {
  selectInLane(row, t);
  saveAddress();
  byId("details").scrollTop = 0;
  focusSelection();
  document.querySelector("#credit, #probabilities").scrollIntoView({ block: "nearest" });
}

function followLink(step) {
  const isDrawn = rowOf(step) >= 0;
  setStep(step);
  saveAddress({ isJump: true });
  if (isDrawn) drawSelection();
  else drawPage();
  byId("details").scrollTop = 0;
  focusSelection();
}

// Selects the next hit after the selected step, or the previous one if `direction` is -1. Both wrap around.
function moveToHit(direction) {
  if (!found.hits.length) return;
  const episodes = lanes.flat();
  const distance = ({ episode, t }) =>
    episode.group.index - currentGroup().index ||
    episodes.indexOf(episode) - episodes.indexOf(view.step.episode) ||
    t - view.step.t;
  const hits = direction > 0 ? found.hits : found.hits.toReversed();
  setStep(hits.find((step) => direction * distance(step) > 0) ?? hits[0]);
  drawPage();
  byId("details").scrollTop = 0;
}

function moveWithKey(event) {
  const row = rowOf(view.step);
  const { t } = view.step;
  const targets = {
    ArrowUp: { row: row - 1, t },
    ArrowDown: { row: row + 1, t },
    ArrowLeft: { row, t: t - 1 },
    ArrowRight: { row, t: t + 1 },
    Home: { row, t: 0 },
    End: { row, t: Infinity },
  };
  const target = targets[event.key];
  if (!target || event.altKey || event.metaKey) return;
  event.preventDefault();
  if (lanes[target.row]) selectInLane(target.row, target.t);
  focusSelection();
}

function changeDisplay(changes) {
  Object.assign(view, changes);
  drawGraph();
  saveAddress();
}

// Browsers limit how often the address may change. So a held key or a dragged slider saves it only when released.
function connectControls() {
  byId("link").hidden = !hasAddress;
  byId("credit-controls").hidden = run.ricol;
  byId("search").maxLength = LONGEST_SEARCH;
  byId("search").oninput = changeFilter;
  byId("failed").onchange = changeFilter;
  byId("search").onkeydown = (event) => {
    if (event.key === "Enter" && !event.isComposing) moveToHit(event.shiftKey ? -1 : 1);
  };
  byId("search").onkeyup = () => saveAddress();
  for (const [id, direction] of Object.entries({ "previous-hit": -1, "next-hit": 1 })) {
    byId(id).onclick = () => {
      moveToHit(direction);
      saveAddress();
    };
  }
  byId("paths").onkeydown = moveWithKey;
  byId("paths").onkeyup = () => saveAddress();
  byId("groups").onchange = () => {
    openGroup(Number(byId("groups").value));
    drawPage();
    saveAddress({ isJump: true });
  };
  byId("episodes").onchange = () => {
    const episode = lanes[rowOf(view.step)][byId("episodes").value];
    view.step = episode.steps[view.step.t];
    drawSelection();
    saveAddress();
  };
  byId("term").onchange = () => changeDisplay({ term: byId("term").value });
  byId("theme").onclick = () => changeDisplay({ theme: document.documentElement.dataset.theme === "dark" ? "light" : "dark" });
  for (const { index, label } of run.methods) {
    const onchange = () => changeDisplay({ methods: run.methods.filter((one) => byId(`method-${one.index}`).checked) });
    const box = element("input", { id: `method-${index}`, type: "checkbox", autocomplete: "off", onchange });
    byId("methods").append(element("label", {}, box, label));
  }
  for (const [name, { max }] of Object.entries(SLIDERS)) {
    byId(name).max = max;
    byId(name).oninput = () => {
      view[name] = Number(byId(name).value);
      drawGraph();
    };
    byId(name).onchange = () => saveAddress();
  }
}

drawRunSummary();
connectControls();
restoreAddress();
// This fires for Back and Forward within the page, and when the fragment is edited.
addEventListener("popstate", restoreAddress);
