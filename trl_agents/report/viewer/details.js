// All that is known of the selected step.

const block = (id, title, text) => Boolean(text) && [element("h3", {}, title), element("pre", { id }, text)];

function textsOf(step) {
  return element(
    "div",
    {},
    block("observation", `Observation ${stateName(step.seen)}`, step.observation),
    block("reply", step.malformed ? "Reply (malformed)" : "Reply", step.completion),
    !run.ricol && block("feedback", "The critic's feedback", step.feedback),
    block("prompt", "Prompt", step.prompt),
    !step.prompt && block("admissible", "Admissible actions", step.actions.join("\n")),
    !step.following && block("last", "The episode's last observation", step.episode.end),
    block("reflection", "Its note for the next attempt", step.reflection),
  );
}

function termsOf(step, { label, place, step_advantage_weight: weight = 1 }) {
  const [value, stepTerm, episodeTerm, advantage] = step.credit[place];
  const penalty = episodeTerm + weight * stepTerm - advantage;
  return [label, fixed(value), signed(episodeTerm), `${brief(weight)} × ${signed(stepTerm)}`, fixed(penalty), signed(advantage)];
}

function explainStepTerm(step, { gamma, gae_lambda }) {
  const [[value, term], next] = [step.credit[0], step.following?.credit[0]];
  const later = next ? ` + ${gamma} × the next value ${fixed(next[0])}` : "";
  const imputed = step.credited === step.reward ? "" : " (with the group's mean for the reward functions that skipped it)";
  const carried = next ? ` + ${brief(gamma * gae_lambda)} (γλ) × the next step term ${signed(next[1])}` : ", as no step follows";
  return (
    "The episode term compares the episode's return with the group's. The step term says how much better the step " +
    `turned out than its state promised. SHADOW's, ${signed(term)}, is the reward ${brief(step.credited)}${imputed}${later} − this value ${fixed(value)}${carried}.`
  );
}

function creditOf(step, methods, alikes, goTo) {
  if (step.episode.reward === null) {
    const reason = "No reward function scored this episode. It is left out of every baseline, and gets no advantage from rewards.";
    return element("div", {}, element("h3", {}, "Credit"), element("p", { id: "credit" }, reason));
  }
  const link = (steps) => {
    const names = steps.map(({ episode }) => episode.name);
    const text = `step ${steps[0].t} of episode${steps.length > 1 ? "s" : ""} ${clipped(names.join(", "), 40)}`;
    return element("button", { class: "link", type: "button", onclick: () => goTo(steps[0]) }, text);
  };
  const averaged = alikes.filter(({ weight }) => weight).sort((a, b) => b.weight - a.weight);
  const apart = alikes.filter(({ weight }) => !weight);
  const total = averaged.reduce((sum, { steps, weight }) => sum + steps.length * weight, 0);
  const meanReturn = (steps) => steps.reduce((sum, other) => sum + other.ret, 0) / steps.length;
  return element(
    "div",
    {},
    element("h3", {}, "Credit"),
    table("credit", ["", "value", "episode term", "+ weight × step term", "− penalty", "= advantage"], methods.map((one) => termsOf(step, one))),
    element("p", { id: "step-term" }, explainStepTerm(step, run.methods[0])),
    element("h3", {}, `SHADOW's value, ${fixed(step.credit[0][0])}, is the weighted mean of these`),
    table(
      "averaged",
      ["state", "history", "weight of each", "share", "mean discounted return"],
      averaged.map(({ steps, weight, same }) => [
        link(steps),
        same ? "the same" : "another",
        brief(weight),
        `${Math.round((100 * steps.length * weight) / total)}%`,
        fixed(meanReturn(steps)),
      ]),
    ),
    element("h3", {}, apart.length ? "Kept apart, although they look alike" : "No look-alike was kept apart"),
    apart.length > 0 && table("apart", ["state", "reason"], apart.map(({ steps, reason }) => [link(steps), reason])),
  );
}

function feedbackOf(step) {
  const bar = (value) =>
    value === undefined
      ? ""
      : element("span", { class: "bar", style: `background: linear-gradient(to right, var(--up) ${100 * value}%, var(--panel) 0)` }, fixed(value));
  const ranking = step.target ?? step.action_probs ?? [];
  const places = [...step.actions.keys()].sort((a, b) => (ranking[b] ?? 0) - (ranking[a] ?? 0));
  const scale = (title) => [title, element("span", { class: "scale" }, ["0", "0.5", "1"].map((mark) => element("span", {}, mark)))];
  const rows = places.map((place) => [step.actions[place], place]).map(([action, place]) => [
    [action, action === step.action && element("b", {}, " (taken)"), action === step.expert_action && " (the expert's)"],
    ...["action_probs", "feedback_probs", "target"].map((name) => bar(step[name]?.[place])),
  ]);
  return element(
    "div",
    {},
    block("feedback", "The critic's feedback", step.feedback ?? "None that could be used, so the step was left out of the loss."),
    element("h3", {}, `Action probabilities, the likeliest ${step.target ? "in the target " : ""}first`),
    table("probabilities", ["action", ...["before", "with the feedback", "target"].map(scale)], rows),
  );
}
