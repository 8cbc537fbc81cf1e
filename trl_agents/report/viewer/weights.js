// A group, and SHADOW's weights on demand. There are too many pairs of steps to store a reason for each.

function readGroup(data) {
  const text = (number) => (number === undefined || number === null ? null : data.texts[number]);
  const nodes = new Map();
  for (const episode of data.episodes) {
    episode.end = text(episode.end);
    episode.steps.forEach((step, t) => {
      for (const name of ["observation", "action", "completion", "feedback", "expert_action", "reflection"]) {
        step[name] = text(step[name]);
      }
      Object.assign(step, { episode, t, following: episode.steps[t + 1], label: step.action || "(no action)" });
      step.actions = text(step.actions).map(text);
      step.prompt = text(step.prompt)?.map(text).join("\n");
      step.credited = step.reward + (step.following ? 0 : (episode.imputed ?? 0));
      // An episode without a known reward is averaged with nothing.
      if (episode.reward === null) return;
      if (!nodes.has(step.node)) nodes.set(step.node, []);
      nodes.get(step.node).push(step);
    });
  }
  return { ...data, goal: text(data.goal), nodes };
}

// Eq. 3 and Eq. 4 again, for the λ and K that the reader has set.
function recompute(group, { gamma, gae_lambda, dca_weight, step_advantage_weight, format_penalty }) {
  for (const steps of group.nodes.values()) {
    const [own, [sum, count]] = [steps.reduce((total, { ret }) => total + ret, 0), steps[0].pool];
    for (const step of steps) step.credit[0][0] = (sum + dca_weight * own) / (count + dca_weight * steps.length);
  }
  for (const step of group.episodes.flatMap(({ reward, steps }) => (reward === null ? [] : steps.toReversed()))) {
    const [[value, , episodeTerm], [nextValue, nextTerm]] = [step.credit[0], step.following?.credit[0] ?? [0, 0]];
    const term = step.credited + gamma * nextValue - value + gamma * gae_lambda * nextTerm;
    step.credit[0] = [value, term, episodeTerm, episodeTerm + step_advantage_weight * term - (step.malformed ? format_penalty : 0)];
  }
}

// Pages often share their opening, so each is quoted from a little before the place where it parts from the other.
function outcomeOf(step, other) {
  if (step.next === "end") return "ended the episode";
  const [text, rival] = [step, other].map((one) => one.following?.observation ?? one.episode.end ?? "");
  let parting = 0;
  while (other.next !== "end" && parting < text.length && text[parting] === rival[parting]) parting += 1;
  const start = parting > 40 ? parting - 20 : 0;
  return `led to “${start ? "…" : ""}${clipped(text.slice(start), 70)}”`;
}

// Algorithm 1 for one pair of look-alike histories: the shortest run of actions that shows them to differ, or null.
function contradiction(group, here, there) {
  for (const pairs = [[here, there, []]]; pairs.length; ) {
    const [u, v, before] = pairs.shift();
    const after = before.length ? `after ${before.join(", then ")}: ` : "";
    const onward = new Map();
    for (const a of group.nodes.get(u)) {
      for (const b of group.nodes.get(v)) {
        if (a.action !== b.action) continue;
        const [paidHere, paidThere] = [a, b].map((step) => step.ownReward ?? step.reward);
        if (paidHere !== paidThere) return `${after}${a.label} paid ${paidThere} there and ${paidHere} here`;
        if (a.next !== b.next && a.next !== null && b.next !== null) {
          const [mine, theirs] = [outcomeOf(a, b), outcomeOf(b, a)];
          const sameText = a.following && b.following && a.following.seen === b.following.seen;
          const difference = sameText ? "the same observation with other actions" : "another state";
          return after + (mine === theirs ? `${a.label} led to ${difference} there` : `${a.label} ${theirs} there and ${mine} here`);
        }
        if (a.following && b.following) onward.set(a.action, [a.following.node, b.following.node, [...before, a.label]]);
      }
    }
    pairs.push(...onward.values());
  }
  return null;
}

function otherActions(here, there) {
  const only = (a, b) => a.actions.find((action) => !b.actions.includes(action));
  const theirs = only(there, here);
  return theirs === undefined ? `${only(here, there)} is offered here and not there` : `${theirs} is offered there and not here`;
}

// Every history with this step's observation: its steps, the weight of each, and the reason if that is 0.
function lookAlikes(group, step, settings) {
  if (step.episode.reward === null) return [];
  return [...group.nodes.values()]
    .filter(([other]) => other.seen === step.seen)
    .map((steps) => {
      const [other] = steps;
      if (other.node === step.node) return { steps, weight: settings.dca_weight + 1, same: true };
      if (!settings.separate_states) return { steps, weight: 1 };
      const reason = other.look === step.look ? contradiction(group, step.node, other.node) : otherActions(step, other);
      return { steps, weight: reason ? 0 : 1, reason };
    });
}
