// Builds elements. Strings become text nodes, never markup, so model output stays text.

const SVG_TAGS = new Set(["svg", "path", "line", "circle", "title"]);

export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat()) {
    if (child instanceof Node || typeof child !== "object") {
      if (child !== false && child !== undefined) node.append(child);
    } else if (child) {
      for (const [name, value] of Object.entries(child)) {
        if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
        else if (name === "style") Object.entries(value).forEach((rule) => node.style.setProperty(...rule));
        else if (value !== false) node.setAttribute(name, value);
      }
    }
  }
  return node;
}

export const count = (number) => number.toLocaleString("en-US");
export const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");
export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { timeStyle: "short" });
export const moment = (seconds) => new Date(seconds * 1000).toLocaleString();
export const problem = (error) => el("p.problem", { role: "alert" }, error.message);

export function verdict(rollout) {
  if (rollout.mask_sample === null) return el("span.muted", "not sealed");
  return rollout.mask_sample ? el("span.badge.bad", "masked") : el("span.badge.good", "trainable");
}
