// The text around the graph: the run's summary, a group's name and goal, and the legend.

function drawRunSummary() {
  const { groups, episodes, steps } = run.totals;
  byId("totals").textContent = [counted(groups, "group"), counted(episodes, "episode"), counted(steps, "step")].join(" · ");
  setChildren(byId("notes"), run.notes.map((note) => element("p", { class: "note" }, note.replaceAll("`", ""))));
  for (const [title, stages] of run.results) {
    const figures = stages.map(([stage, value]) => `${fixed(value)} ${stage}`).join(", ");
    byId("results").append(element("span", {}, element("b", {}, `${title}: `), figures));
  }
  setChildren(byId("curves"), run.curves.map(drawCurve));
}

function describeGroup({ name, rollout, task, episodes, successes }) {
  const outcome = successes === null ? counted(episodes, "episode") : `${successes} of ${episodes} succeeded`;
  return [name, rollout !== null && `rollout ${rollout}`, outcome, task && `task ${task}`].filter(Boolean).join(" · ");
}

function describeGoal(group, pattern) {
  const differs = "The advantages that are stored with this group differ from those below, so other settings gave them.";
  const goal = matches(group.goal, pattern) ? highlighted(group.goal, pattern) : group.goal;
  return [
    Boolean(goal) && element("div", { class: "goal" }, element("b", {}, "Goal: "), goal),
    matches(group.task, pattern) && element("div", {}, element("b", {}, "Task: "), highlighted(group.task, pattern)),
    group.storedDiffers && !run.ricol && element("p", { class: "note" }, differs),
  ];
}

function colourMeanings(group, view) {
  if (run.ricol) return { down: "less likely than before", up: "more likely than before" };
  const hasNoBaseline = group.episodes.length === 1 && run.storedMethod !== "ppo";
  if (view.term === "stepTerm" || hasNoBaseline) return { down: "worse than its state promised", up: "better than its state promised" };
  const verb = run.storedMethod ? "made" : "would be made";
  return { down: `${verb} less likely`, up: `${verb} more likely` };
}

function describeColours(group, view) {
  const { down, up } = colourMeanings(group, view);
  return [
    element("span", { class: "swatch", style: tint(-1) }, `− ${down}`),
    element("span", { class: "swatch", style: tint(1) }, `+ ${up}`),
  ];
}

function describeKey(group, view) {
  const states =
    "A pill is a state, and spans the episodes that share its history. States with one letter have the same " +
    "observation. Arrow keys move between steps.";
  if (run.ricol) return `${states} Under each action is its probability: as it was played, with the feedback in the prompt, and in the target.`;
  const stored = run.methods.find(({ method }) => method === run.storedMethod);
  const slidersMoved = view.gae_lambda !== shadow.gae_lambda || view.dca_weight !== shadow.dca_weight;
  const storedSettings = stored === shadow && slidersMoved ? `, with λ ${shadow.gae_lambda} and K ${shadow.dca_weight}` : "";
  const scaled = view.methods.filter(({ scale_rewards }) => scale_rewards === "group").map(({ label }) => label);
  const sentences = [
    group.episodes.length === 1 && "This group has one episode, so there is no other to compare it with, only its own steps.",
    states,
    "For the selected step, its own state is filled, those that SHADOW averages it with are ringed, and those kept apart are dashed.",
    `γ ${shadow.gamma}, λ ${view.gae_lambda}, K ${view.dca_weight}${shadow.separate_states ? "" : ", no DIS"}.`,
    scaled.length > 0 && `Divided by the standard deviation: ${scaled.join(", ")}.`,
    stored && `The stored advantages are ${stored.label}'s${storedSettings}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}
