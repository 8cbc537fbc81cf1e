// The data that page.py and groups.py embed in the page. A group is parsed when it is first needed.

const run = dataOf("run");
run.methods.forEach((method, index) => {
  method.index = index;
});
// A step has one credit entry for each of `run.methods`, and SHADOW is the first.
const shadow = run.methods[0];

const TEXT_FIELDS = ["observation", "action", "completion", "feedback", "expert_action", "reflection"];
const LONGEST_LABEL = 90;
const parsedGroups = new Map();

function groupAt(index) {
  if (!parsedGroups.has(index)) parsedGroups.set(index, readGroup(index));
  return parsedGroups.get(index);
}

function readGroup(index) {
  const data = dataOf(`group-${index}`);
  // An entry of `texts` is a string, or a list of the ids of other entries.
  const lookUp = (id) => {
    const entry = data.texts[id] ?? null;
    return Array.isArray(entry) ? entry.map(lookUp) : entry;
  };
  // `nodes` has the steps that share each history.
  const group = { ...data, ...run.groups[index], index, episodes: data.episodes, goal: lookUp(data.goal), nodes: new Map() };
  // Steps have the same `path` if all steps up to them are drawn alike.
  const paths = new Map();
  for (const episode of group.episodes) {
    episode.group = group;
    episode.end = lookUp(episode.end);
    // A list of images has each one's mark and its data URL.
    episode.endImages = lookUp(episode.endImages) ?? [];
    episode.goalImages = lookUp(episode.goalImages) ?? [];
    episode.steps.forEach((step, t) => {
      for (const name of TEXT_FIELDS) step[name] = lookUp(step[name]);
      step.images = lookUp(step.images) ?? [];
      step.promptImages = lookUp(step.promptImages) ?? episode.goalImages;
      step.episode = episode;
      step.t = t;
      // An outside agent's calls can branch into several chains, and credit follows each of those.
      step.following = episode.steps["successor" in step ? step.successor : t + 1];
      const pathKey = `${episode.steps[t - 1]?.path} ${step.node}`;
      if (!paths.has(pathKey)) paths.set(pathKey, paths.size);
      step.path = paths.get(pathKey);
      step.actions = lookUp(step.actions);
      // Joined only when shown, since all prompts together can be many times the size of the page.
      step.readPrompt = () => lookUp(step.prompt)?.flat().join("");
      step.columns = (step.columns ?? []).map((ids) => ids.map(lookUp));
      step.credit = step.credit.map(([value, stepTerm, episodeTerm, advantage]) => ({ value, stepTerm, episodeTerm, advantage }));
      step.originalCredit = step.credit[0];
      step.creditedReward = (step.chainReward ?? step.reward) + (step.following ? 0 : (episode.imputed ?? 0));
      // An episode without a known reward is left out of every mean.
      if (episode.reward === null) return;
      if (!group.nodes.has(step.node)) group.nodes.set(step.node, []);
      group.nodes.get(step.node).push(step);
    });
  }
  return group;
}

// The action, shortened so that it still differs from the other episodes' actions at this step.
function labelOf(step) {
  if (!step.action) return "(no action)";
  if (step.action.length <= LONGEST_LABEL) return step.action;
  const others = new Set(step.episode.group.episodes.map(({ steps }) => steps[step.t]?.action ?? ""));
  others.delete(step.action);
  step.label ??= shortenDistinctly(step.action, [...others]);
  return step.label;
}

// Keeps the start of `text`, and an excerpt around each place where one of `others` first differs from it.
function shortenDistinctly(text, others) {
  const characters = [...text];
  const differences = others.map((other) => commonPrefixLength(characters, [...other])).sort((a, b) => a - b);
  const hasLateDifference = differences.at(-1) > LONGEST_LABEL - 10;
  let end = hasLateDifference ? 30 : LONGEST_LABEL - 1;
  let label = characters.slice(0, end).join("");
  for (const position of differences.filter((one) => hasLateDifference && one >= 20)) {
    const start = Math.max(end, position - 12);
    if (start > end) label += "…";
    end = position + 24;
    label += characters.slice(start, end).join("");
  }
  return end < characters.length ? `${label}…` : label;
}
