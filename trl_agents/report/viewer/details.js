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

function creditOf(step, methods, alikes, goTo) {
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
    table(
      "credit",
      ["", "value", "step term", "episode term", "advantage"],
      methods.map(({ label, place }) => [label, fixed(step.credit[place][0]), ...step.credit[place].slice(1).map(signed)]),
    ),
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
  const rows = step.actions.map((action, place) => [
    [action, action === step.action && element("b", {}, " (taken)"), action === step.expert_action && " (the expert's)"],
    ...["action_probs", "feedback_probs", "target"].map((name) => bar(step[name]?.[place])),
  ]);
  return element(
    "div",
    {},
    block("feedback", "The critic's feedback", step.feedback ?? "None that could be used, so the step was left out of the loss."),
    element("h3", {}, "Action probabilities"),
    table("probabilities", ["action", "before", "with the feedback", "target"], rows),
  );
}
