// Which episodes the search and the filter let through, and the link to a step.

const groups = new Map();

function groupAt(place) {
  if (!groups.has(place)) groups.set(place, readGroup(dataOf(`group-${place}`)));
  return groups.get(place);
}

const wantedText = () => byId("search").value.trim().toLowerCase();
const hasText = (...texts) => texts.some((text) => text?.toLowerCase().includes(wantedText()));
const isHit = (step) => Boolean(wantedText()) && hasText(step.observation, step.action, step.completion, step.feedback);

// A log that does not say what a success is has only its rewards to go by.
const hasFailed = ({ success, reward }) => (success === null ? reward !== null && reward <= 0 : !success);

function wantedIn(place) {
  const group = groupAt(place);
  const asAWhole = !wantedText() || hasText(group.goal, run.groups[place].task);
  return (episode) =>
    (!byId("failed").checked || hasFailed(episode)) && (asAWhole || hasText(episode.end) || episode.steps.some(isHit));
}

function wantedGroups() {
  const places = [...run.groups.keys()];
  if (!wantedText() && !byId("failed").checked) return { places, episodes: null };
  const counts = places.map((place) => groupAt(place).episodes.filter(wantedIn(place)).length);
  return { places: places.filter((place) => counts[place]), episodes: counts.reduce((a, b) => a + b, 0) };
}

const linkTo = (place, step) => `#${new URLSearchParams({ group: run.groups[place].name, episode: step.episode.name, step: step.t })}`;

function linkedStep() {
  const link = new URLSearchParams(location.hash.slice(1));
  const place = run.groups.findIndex(({ name }) => name === link.get("group"));
  const episode = place >= 0 && groupAt(place).episodes.find(({ name }) => name === link.get("episode"));
  return { place, step: episode?.steps?.[link.get("step")] };
}
