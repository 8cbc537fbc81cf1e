// SHADOW's credit and weights, computed on demand. There are too many pairs of steps to store a reason for each.

// Eq. 3 and Eq. 4, for the λ and K that the reader has set.
function recomputeCredit(group, { gamma, gae_lambda, dca_weight, step_advantage_weight, format_penalty }) {
  const isOriginal = gae_lambda === shadow.gae_lambda && dca_weight === shadow.dca_weight;
  const values = new Map();
  for (const [node, steps] of group.nodes) {
    const { pooledReturn, pooledCount } = steps[0];
    const ownReturn = sum(steps.map((step) => step.discountedReturn));
    values.set(node, (pooledReturn + dca_weight * ownReturn) / (pooledCount + dca_weight * steps.length));
  }
  for (const episode of group.episodes.filter(({ reward }) => reward !== null)) {
    for (const step of episode.steps.toReversed()) {
      const next = step.following?.credit[0] ?? { value: 0, stepTerm: 0 };
      const value = values.get(step.node);
      const stepTerm = step.creditedReward + gamma * next.value - value + gamma * gae_lambda * next.stepTerm;
      const { episodeTerm } = step.originalCredit;
      const advantage = episodeTerm + step_advantage_weight * stepTerm - (step.malformed ? format_penalty : 0);
      step.credit[0] = isOriginal ? step.originalCredit : { value, stepTerm, episodeTerm, advantage };
    }
  }
}

// Observations often begin alike, so the quote starts a little before the first difference from the other step's.
function describeOutcome(step, other) {
  if (step.next === "end") return "ended the episode";
  const nextObservation = (one) => one.following?.observation ?? one.episode.end ?? "";
  const text = nextObservation(step);
  const shared = other.next === "end" ? 0 : commonPrefixLength(text, nextObservation(other));
  const start = shared > 40 ? shared - 20 : 0;
  return `led to “${start ? "…" : ""}${clipped(text.slice(start), 70)}”`;
}

// How two steps with the same action turned out differently, or null. Without `ofHere`, `ofThere` says it all.
function compareOutcomes(here, there) {
  const rewardHere = here.ownReward ?? here.reward;
  const rewardThere = there.ownReward ?? there.reward;
  if (rewardHere !== rewardThere) return { ofThere: `paid ${rewardThere}`, ofHere: String(rewardHere) };
  if (here.next === there.next || here.next === null || there.next === null) return null;
  const ofHere = describeOutcome(here, there);
  const ofThere = describeOutcome(there, here);
  if (ofHere !== ofThere) return { ofThere, ofHere };
  const isSameText = here.following && there.following && here.following.seen === there.following.seen;
  return { ofThere: isSameText ? "led to the same observation with other actions" : "led to another state" };
}

// Algorithm 1 for two look-alike histories: a breadth-first search for actions that show them to differ.
// Returns the actions `before`, the two steps `here` and `there` whose outcomes differ, and those outcomes. Or null.
function findContradiction(group, ownNode, otherNode) {
  const queue = [{ ownNode, otherNode, before: [] }];
  while (queue.length) {
    const pair = queue.shift();
    const successors = new Map();
    for (const here of group.nodes.get(pair.ownNode)) {
      for (const there of group.nodes.get(pair.otherNode)) {
        if ((here.chainAction ?? here.action) !== (there.chainAction ?? there.action)) continue;
        const outcomes = compareOutcomes(here, there);
        if (outcomes) return { before: pair.before, here, there, ...outcomes };
        if (!here.following || !there.following) continue;
        const before = [...pair.before, here];
        successors.set(here.action, { ownNode: here.following.node, otherNode: there.following.node, before });
      }
    }
    queue.push(...successors.values());
  }
  return null;
}

// Every history with this step's observation: its steps, and the weight of each in this step's value.
// A weight of 0 comes with a `contradiction`, unless the admissible actions already differ.
function lookAlikes(step, settings) {
  if (step.episode.reward === null) return [];
  const { group } = step.episode;
  const histories = [...group.nodes.values()].filter((steps) => steps[0].seen === step.seen);
  return histories.map((steps) => {
    const other = steps[0];
    if (other.node === step.node) return { steps, kind: "same", weight: settings.dca_weight + 1 };
    if (!settings.separate_states) return { steps, kind: "alike", weight: 1 };
    if (other.look !== step.look) return { steps, kind: "apart", weight: 0 };
    const contradiction = findContradiction(group, step.node, other.node);
    return contradiction ? { steps, kind: "apart", weight: 0, contradiction } : { steps, kind: "alike", weight: 1 };
  });
}
