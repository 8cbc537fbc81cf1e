// The search and the filter: which episodes pass, which steps are hits, and how a hit is highlighted.

const LONGEST_SEARCH = 200;
// In scripts that are written without spaces, a word may begin or end at any character.
const UNSPACED = "[\\p{scx=Han}\\p{scx=Hiragana}\\p{scx=Katakana}\\p{sc=Thai}\\p{sc=Lao}\\p{sc=Khmer}\\p{sc=Myanmar}]";
const WORD_CHARACTER = `(?!${UNSPACED})[\\p{L}\\p{N}\\p{M}]`;
const STARTS_WITH_WORD = new RegExp(`^${WORD_CHARACTER}`, "u");
const ENDS_WITH_WORD = new RegExp(`${WORD_CHARACTER}$`, "u");

// Matches the query as whole words, in any case. Null for an empty query.
function searchPattern(query) {
  const text = query.trim();
  if (!text) return null;
  const literal = text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, "\\s+");
  // In a tool call's JSON, a word may also follow an escaped line break.
  const start = STARTS_WITH_WORD.test(text) ? `(?:(?<!${WORD_CHARACTER})|(?<=\\\\[nrt]))` : "";
  const end = ENDS_WITH_WORD.test(text) ? `(?!${WORD_CHARACTER})` : "";
  return new RegExp(`${start}(${literal})${end}`, "iu");
}

const matches = (text, pattern) => Boolean(text && pattern?.test(text));

// `split` puts the pattern's captured matches at the odd indices.
function highlighted(text, pattern) {
  if (!pattern) return text;
  return text.split(pattern).map((part, index) => (index % 2 ? element("mark", {}, part) : part));
}

// The first of a step's texts that matches, as `{name, text}`. Prompts are not searched: they repeat earlier steps.
function hitIn(step, pattern) {
  const texts = {
    action: step.action,
    observation: step.observation,
    reply: step.completion,
    feedback: step.feedback,
    "last observation": step === step.episode.steps.at(-1) ? step.episode.end : null,
  };
  const name = Object.keys(texts).find((key) => matches(texts[key], pattern));
  return name && { name, text: texts[name] };
}

// A log that does not record success has only its rewards to go by.
const hasFailed = ({ success, reward }) => (success === null ? reward !== null && reward <= 0 : !success);

// Returns what passes the search and the filter: `groups` as indices, and `hits` as steps in the order they are drawn.
function findEpisodes({ search, failed }) {
  const pattern = searchPattern(search);
  const isHit = (step) => Boolean(hitIn(step, pattern));
  const matchesTask = (group) => matches(group.goal, pattern) || matches(group.task, pattern);
  const matchesSearch = (episode) => !pattern || matchesTask(episode.group) || episode.steps.some(isHit);
  const passes = (episode) => (!failed || hasFailed(episode)) && matchesSearch(episode);
  const found = { pattern, passes, isFiltered: Boolean(pattern) || failed, groups: [], episodeCount: 0, hits: [] };
  if (!found.isFiltered) return { ...found, groups: [...run.groups.keys()] };

  for (const index of run.groups.keys()) {
    const episodes = lanesOf(groupAt(index).episodes.filter(passes), passes).flat();
    if (!episodes.length) continue;
    found.groups.push(index);
    found.episodeCount += episodes.length;
    if (!pattern) continue;
    const hits = episodes.flatMap(({ steps }) => steps.filter(isHit));
    // If only the goal or the task matches, the group's first step stands for it.
    found.hits = found.hits.concat(hits.length ? hits : [episodes[0].steps[0]]);
  }
  return found;
}
