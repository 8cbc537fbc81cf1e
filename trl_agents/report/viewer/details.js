// The panel that describes the selected step.

// `context` has the search's `pattern`, the `methods` to show, SHADOW's `settings`, the step's `lookAlikes`,
// `isDrawn(step)`, and `onOpen(step)`, which follows a link. Each section returns elements, or false for none.
function drawDetails(step, context) {
  const sections = [hitSection, chainSection, imageSection, creditSection, probabilitySection, columnSection, weightSection, textSection];
  return sections.map((section) => section(step, context));
}

const heading = (text) => element("h3", {}, text);

// The matching text may be far down the panel, so the top has an excerpt.
function hitSection(step, { pattern }) {
  const hit = hitIn(step, pattern);
  if (!hit) return false;
  const match = pattern.exec(hit.text);
  const before = hit.text.slice(0, match.index);
  const after = hit.text.slice(match.index + match[0].length);
  const excerpt = [before.length > 60 && "…", before.slice(-60), element("mark", {}, match[0]), clipped(after, 60)];
  return element("p", { id: "hit", class: "note" }, element("b", {}, `In the ${hit.name}: `), excerpt);
}

function chainSection(step, { onOpen }) {
  if (!("successor" in step)) return false;
  const parent = step.episode.steps[step.parent ?? step.t - 1];
  const linkTo = (other) => stepLink(other, `step ${other.t}`, onOpen);
  const begins = !parent || parent.following !== step;
  const start = begins ? ["This call begins a chain of calls", parent && [", after ", linkTo(parent)]] : ["This call continues ", linkTo(parent)];
  const end = step.following ? ["The chain goes on at ", linkTo(step.following), "."] : "The chain ends here, and is credited with the episode's reward.";
  return element("p", { id: "chain", class: "note" }, start, ". ", end);
}

function imageSection(step) {
  const figure = ([mark, src]) => element("figure", {}, element("img", { src, alt: mark }), element("figcaption", {}, mark));
  const gallery = (id, title, images) => images.length > 0 && [heading(title), element("div", { id, class: "gallery" }, images.map(figure))];
  return [
    gallery("images", "What it saw", step.images),
    gallery("prompt-images", "The prompt's other images", step.promptImages),
    !step.following && gallery("last-images", "The episode's last frame", step.episode.endImages),
  ];
}

function textSection(step, { pattern }) {
  const block = (id, title, text) => Boolean(text) && [heading(title), element("pre", { id }, highlighted(text, pattern))];
  const prompt = step.readPrompt();
  return [
    block("observation", `Observation ${stateName(step.seen)}`, step.observation),
    labelOf(step) !== step.action && block("action", "Action", step.action),
    block("reply", step.malformed ? "Reply (malformed)" : "Reply", step.completion),
    !hasProbabilities(step) && block("feedback", "The critic's feedback", step.feedback),
    block("prompt", "Prompt", prompt),
    !prompt && block("admissible", "Admissible actions", step.actions.join("\n")),
    step === step.episode.steps.at(-1) && block("last", "The episode's last observation", step.episode.end),
    block("reflection", "Its note for the next attempt", step.reflection),
  ];
}

function columnSection(step) {
  return step.columns.length > 0 && [heading("Other columns"), table("columns", ["column", "value"], step.columns)];
}

function creditRow(step, method) {
  const { value, stepTerm, episodeTerm, advantage } = step.credit[method.index];
  if (!method.hasTerms) return [method.label, "", "", "", "", signed(advantage)];
  const weight = method.step_advantage_weight ?? 1;
  const penalty = episodeTerm + weight * stepTerm - advantage;
  const weighted = `${brief(weight)} × ${signed(stepTerm)}`;
  return [method.label, fixed(value), signed(episodeTerm), weighted, fixed(penalty), signed(advantage)];
}

function explainStepTerm(step, { gamma, gae_lambda }) {
  const { value, stepTerm } = step.credit[0];
  const next = step.following?.credit[0];
  const imputed = step.creditedReward === (step.chainReward ?? step.reward) ? "" : " (with the group's mean for the reward functions that skipped it)";
  const later = next ? ` + ${gamma} × the next value ${fixed(next.value)}` : "";
  const carried = next ? ` + ${brief(gamma * gae_lambda)} (γλ) × the next step term ${signed(next.stepTerm)}` : ", as no step follows";
  return (
    "The episode term compares the episode's return with the group's. The step term says how much better the step " +
    `turned out than its state promised. SHADOW's, ${signed(stepTerm)}, is the reward ${brief(step.creditedReward)}` +
    `${imputed}${later} − this value ${fixed(value)}${carried}.`
  );
}

function creditSection(step, { methods, settings }) {
  if (run.ricol) return false;
  if (step.episode.reward === null) {
    const reason = "No reward function scored this episode. It is left out of every baseline, and gets no advantage from rewards.";
    return [heading("Credit"), element("p", { id: "credit" }, reason)];
  }
  const header = ["", "value", "episode term", "+ weight × step term", "−\u00a0penalty", "=\u00a0advantage"];
  return [
    heading("Credit"),
    table("credit", header, methods.map((method) => creditRow(step, method))),
    element("p", { id: "step-term" }, explainStepTerm(step, settings)),
  ];
}

function stepLink(step, text, onOpen) {
  const title = `Open step ${step.t} of episode ${step.episode.name}`;
  return element("button", { class: "link", type: "button", title, onclick: () => onOpen(step) }, text);
}

// The episodes that share a history may go on differently, so the link opens the one that a contradiction is about.
function lookAlikeLink({ steps, contradiction }, { isDrawn, onOpen }) {
  const { t } = steps[0];
  const target = contradiction ? steps.find(({ episode }) => episode === contradiction.there.episode) : (steps.find(isDrawn) ?? steps[0]);
  const names = steps.map(({ episode }) => episode.name).join(", ");
  return stepLink(target, `step ${t} of episode${steps.length > 1 ? "s" : ""} ${clipped(names, 40)}`, onOpen);
}

function explainSeparation(step, { steps, contradiction }, onOpen) {
  if (!contradiction) {
    const onlyThere = steps[0].actions.find((action) => !step.actions.includes(action));
    if (onlyThere !== undefined) return `${onlyThere} is offered there and not here`;
    const onlyHere = step.actions.find((action) => !steps[0].actions.includes(action));
    return `${onlyHere} is offered here and not there`;
  }
  const { before, here, there, ofHere, ofThere } = contradiction;
  return [
    before.length > 0 && `after ${before.map(labelOf).join(", then ")}: `,
    `${labelOf(here)} ${ofThere} `,
    stepLink(there, "there", onOpen),
    ofHere !== undefined && [` and ${ofHere} `, stepLink(here, "here", onOpen)],
  ];
}

// The states whose returns SHADOW's value averages, and the look-alikes that it leaves out.
function weightSection(step, context) {
  if (!context.lookAlikes.length) return false;
  const averaged = context.lookAlikes.filter(({ weight }) => weight).sort((a, b) => b.weight - a.weight);
  const totalWeight = sum(averaged.map(({ steps, weight }) => steps.length * weight));
  const averagedRows = averaged.map((alike) => [
    lookAlikeLink(alike, context),
    alike.kind === "same" ? "the same" : "another",
    brief(alike.weight),
    `${Math.round((100 * alike.steps.length * alike.weight) / totalWeight)}%`,
    fixed(sum(alike.steps.map((other) => other.discountedReturn)) / alike.steps.length),
  ]);
  const apart = context.lookAlikes.filter(({ weight }) => !weight);
  const apartRows = apart.map((alike) => [lookAlikeLink(alike, context), explainSeparation(step, alike, context.onOpen)]);
  return [
    heading(`SHADOW's value, ${fixed(step.credit[0].value)}, is the weighted mean of these`),
    table("averaged", ["state", "history", "weight of each", "share", "mean discounted return"], averagedRows),
    heading(apart.length ? "Kept apart, although they look alike" : "No look-alike was kept apart"),
    apart.length > 0 && table("apart", ["state", "reason"], apartRows),
  ];
}

// Beside another objective, RICOL's figures are shown for the steps that have a target.
const hasProbabilities = (step) => run.ricol || Boolean(step.target);

function probabilityBar(probability) {
  if (probability === undefined) return "";
  const style = `background: linear-gradient(to right, var(--up) ${100 * probability}%, var(--panel) 0)`;
  return element("span", { class: "bar", style }, fixed(probability));
}

function probabilitySection(step, { pattern }) {
  if (!hasProbabilities(step)) return false;
  const ranking = step.target ?? step.action_probs ?? [];
  const order = [...step.actions.keys()].sort((a, b) => (ranking[b] ?? 0) - (ranking[a] ?? 0));
  const rows = order.map((index) => {
    const action = step.actions[index];
    const name = [action, action === step.action && element("b", {}, " (taken)"), action === step.expert_action && " (the expert's)"];
    const bars = ["action_probs", "feedback_probs", "target"].map((column) => probabilityBar(step[column]?.[index]));
    return [name, ...bars];
  });
  const withScale = (title) => [title, element("span", { class: "scale" }, ["0", "0.5", "1"].map((tick) => element("span", {}, tick)))];
  const feedback = step.feedback ? highlighted(step.feedback, pattern) : "None that could be used, so the step was left out of the loss.";
  return [
    heading("The critic's feedback"),
    element("pre", { id: "feedback" }, feedback),
    heading(`Action probabilities, the likeliest ${step.target ? "in the target " : ""}first`),
    table("probabilities", ["action", ...["before", "with the feedback", "target"].map(withScale)], rows),
  ];
}
