// All that the page shows follows from the URL's fragment, so any view can be linked to.

/** The run, taskset and agent that everything on the page is about. */
export const SCOPE = ["other", "taskset", "agent"];
export const FILTERS =
  "text within min max task only stop error metric min_metric max_metric min_version max_version".split(" ");
/** Places within one rollout, which mean nothing in another. */
const WITHIN = { thread: null, branch: null, at: null, members: null };

export const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

const query = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => value != null && value !== ""));

/** A link to this view with some changes; null removes a key. */
export const link = (changes) => `#${query({ ...route(), ...changes })}`;
export const linkToRollout = (id, changes) => link({ ...WITHIN, id, ...changes });
export const linkToTable = () => linkToRollout(null, { tab: null });

export const pick = (place, names) => Object.fromEntries(names.map((name) => [name, place[name]]));
export const cleared = (names) => Object.fromEntries(names.map((name) => [name, null]));

/** A link to one task's rollouts, oldest policy first. */
export const linkToTask = ({ taskset, task }, changes) =>
  link({ ...cleared([...FILTERS, "view", "page", "order"]), taskset, task, sort: "version", ...changes });

export async function get(name, values = {}) {
  const response = await fetch(`api/${name}?${query({ ...pick(route(), SCOPE), ...values })}`).catch(() => {
    throw new Error("The viewer does not answer. Is envserver view still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
