// Every element is made here, and a string only ever becomes a text node.

export const $ = (selector) => document.querySelector(selector);

/** h("a.chip.on", { href }, ...children). A property named --x is a CSS variable. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const properties = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else element[name] = value;
  }
  return fill(element, rest);
}

/** Replaces the children, leaving out null, undefined and false. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

/** An inline task is numbered by a negative digest of its fields. */
export const taskName = (task) => (task < 0 ? `inline ${(-task).toString(16).slice(-4)}` : `${task}`);

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (share) => `${+(100 * share).toFixed(1)}%`;
export const signed = (number) => (number > 1e-12 ? "+" : "") + decimal(number);

export function decimal(number) {
  if (number === null) return "–";
  const size = Math.abs(number);
  if (size < 1e-12) return "0.000"; // what rounding leaves of a reward less an equal mean
  return size < 1e-3 || size >= 1e6 ? number.toExponential(1) : number.toFixed(3);
}

export function duration(seconds) {
  if (seconds < 1) return `${+(1000 * seconds).toFixed(seconds < 0.1 ? 1 : 0)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${(seconds / 60).toFixed(1)} min`;
}

export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p", advice));

export const outcome = ({ stop, truncated }, error) => [
  error && h("span.tag.bad", error),
  stop && h(`span.tag.${truncated ? "warn" : ""}`, stop),
  truncated && !stop && h("span.tag.warn", "truncated"),
];

export const advantage = (value) =>
  h(`span.number.${value > 1e-12 ? "up" : value < -1e-12 ? "down" : "faint"}`, signed(value));

/** `href` gives the link to a page. */
export function pager(label, page, pages, href) {
  const step = (rel, text, to) => h("a.button", to >= 0 && to < pages ? { rel, href: href(to) } : {}, text);
  return h(
    "nav.pager",
    h("span", label),
    pages > 1 && [step("prev", "Previous", page - 1), step("next", "Next", page + 1)],
  );
}
