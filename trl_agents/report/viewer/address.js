// The view, which is all that the reader has chosen, and its form in the address's fragment.

const SLIDERS = {
  gae_lambda: { parameter: "lambda", max: 1 },
  dca_weight: { parameter: "K", max: Math.max(50, shadow.dca_weight) },
};
// A notebook's frame has no address of its own.
const hasAddress = window === top;

function defaultView() {
  return {
    // The selected step, which also gives the episode and the group. Null if no episode passes the filter.
    step: null,
    // Episodes of that group that a link opened, which are drawn although the filter would hide them.
    linkedEpisodes: [],
    search: "",
    failed: false,
    term: "advantage",
    methods: run.methods.filter(({ shown }) => shown),
    gae_lambda: shadow.gae_lambda,
    dca_weight: shadow.dca_weight,
    theme: null,
  };
}

// Defaults are left out, so that a page that is written again with other settings shows those after a reload.
function addressOf(view) {
  const defaults = defaultView();
  const parameters = new URLSearchParams();
  if (view.step) {
    parameters.set("group", view.step.episode.group.name);
    parameters.set("episode", view.step.episode.name);
    parameters.set("step", view.step.t);
  }
  for (const episode of view.linkedEpisodes) parameters.append("also", episode.name);
  if (view.search) parameters.set("search", view.search);
  if (view.failed) parameters.set("only", "failed");
  if (view.term !== defaults.term) parameters.set("term", view.term);
  if (run.methods.some((method) => method.shown !== view.methods.includes(method))) {
    for (const { method } of view.methods) parameters.append("method", method);
    if (!view.methods.length) parameters.set("method", "");
  }
  for (const [name, { parameter }] of Object.entries(SLIDERS)) {
    if (view[name] !== defaults[name]) parameters.set(parameter, view[name]);
  }
  if (view.theme) parameters.set("theme", view.theme);
  return `#${parameters}`;
}

// Any address gives a valid view. Parameters that do not fit this page keep their defaults, and are listed in `ignored`.
function readAddress(fragment) {
  const parameters = new URLSearchParams(fragment.slice(1));
  const view = defaultView();
  const ignored = [];
  // `parse` returns undefined for a value that does not fit.
  const read = (parameter, parse) => {
    if (!parameters.has(parameter)) return undefined;
    const value = parse(parameters.get(parameter));
    if (value === undefined) ignored.push(parameter);
    return value;
  };
  const oneOf = (choices) => (text) => choices.find((choice) => choice === text);
  const numberUpTo = (max) => (text) => (text.trim() && Number(text) >= 0 && Number(text) <= max ? Number(text) : undefined);

  view.search = read("search", (text) => text.slice(0, LONGEST_SEARCH).replace(/\s/g, " ")) ?? "";
  view.failed = Boolean(read("only", oneOf(["failed"])));
  view.term = read("term", oneOf(["advantage", "stepTerm"])) ?? view.term;
  view.theme = read("theme", oneOf(["light", "dark"])) ?? null;
  for (const [name, { parameter, max }] of Object.entries(SLIDERS)) {
    view[name] = read(parameter, numberUpTo(max)) ?? view[name];
  }
  if (parameters.has("method")) {
    const names = parameters.getAll("method").filter(Boolean);
    const methods = run.methods.filter(({ method }) => names.includes(method));
    if (methods.length < new Set(names).size) ignored.push("method");
    if (methods.length || !names.length) view.methods = methods;
  }

  const groupIndex = read("group", (text) => [...run.groups.keys()].find((index) => run.groups[index].name === text));
  const episodes = groupIndex === undefined ? [] : groupAt(groupIndex).episodes;
  const episode = read("episode", (text) => episodes.find(({ name }) => name === text));
  const step = read("step", (text) => episode?.steps.find(({ t }) => String(t) === text));
  view.step = step ?? episode?.steps[0] ?? null;
  view.linkedEpisodes = episodes.filter(({ name }) => parameters.getAll("also").includes(name));
  return { view, groupIndex, ignored };
}
