// Picks the view that the URL names, and asks for a token when the service does.

import { get, link, place, rememberToken } from "./api.js";
import { count, el, problem } from "./dom.js";
import { rolloutView } from "./rollout.js";
import { runView } from "./run.js";

let latest;

async function show() {
  const turn = (latest = Symbol());
  const at = place();
  let view;
  try {
    view = await (at.rollout ? rolloutView(at) : at.run ? runView(at) : runsView());
  } catch (error) {
    view = [problem(error), [401, 403].includes(error.status) && tokenForm()];
  }
  if (turn !== latest) return;
  const trail = [at.run && el("a", { href: link({ run: at.run }) }, at.run), at.rollout && el("span", at.rollout)];
  document.querySelector("nav").replaceChildren(...trail.filter(Boolean));
  document.querySelector("main").replaceChildren(...view.filter(Boolean));
  document.querySelector("#tip").hidden = true;
}

async function runsView() {
  const { runs } = await get("runs");
  if (runs.length === 1) location.replace(link({ run: runs[0].run }));
  const row = ({ run, rollouts }) =>
    el("tr", el("td", el("a", { href: link({ run }) }, run)), el("td.number", count(rollouts)));
  const table = el("table", el("tr", el("th", "Run"), el("th.number", "Rollouts")), runs.map(row));
  return [el("section", el("h2", "Runs"), runs.length ? table : el("p.muted", "Nothing has been pushed yet."))];
}

function tokenForm() {
  const field = el("input", { type: "password", autocomplete: "off", required: "", pattern: "[ -~]+" });
  const submit = (event) => {
    event.preventDefault();
    rememberToken(field.value.trim());
    show();
  };
  return el("form.filters", { onsubmit: submit }, el("label", "Read token", field), el("button", "Open"));
}

addEventListener("hashchange", show);
show();
