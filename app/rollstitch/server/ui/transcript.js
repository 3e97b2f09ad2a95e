// The text of a call and of the few before it. Trained tokens are shaded by logprob, and show their head on hover.

import { get } from "./api.js";
import { count, el, problem } from "./dom.js";

const CALLS_AT_ONCE = 4;
const DARKEST_LOGPROB = -6;

export function transcript(at, calls, lastId) {
  let next = calls.get(lastId);
  const showEarlier = () => {
    for (let shown = 0; next && shown < CALLS_AT_ONCE; shown++) {
      const parent = calls.get(next.parent_call_id);
      earlier.after(turn(at, next, parent));
      next = parent;
    }
    earlier.hidden = !next;
  };
  const earlier = el("button", { onclick: showEarlier }, "Show earlier calls");
  const legend = el("p.muted", "The darker a trained token, the less likely it was. Hover over one for its head.");
  const view = el("div", legend, earlier);
  showEarlier();
  return view;
}

function turn(at, call, parent) {
  const title = el("h3", call.model_call_id, " ", el("span.disposition", call.disposition));
  const view = el(`div.turn.${call.disposition}`, title);
  const start = parent ? parent.prompt_tokens + parent.generated_tokens : 0;
  const path = `rollouts/${encodeURIComponent(at.rollout)}/calls/${encodeURIComponent(call.model_call_id)}/text`;
  const omitted = (tokens) => tokens > 0 && el("em.muted", `[${count(tokens)} more tokens]`);
  get(path, { run: at.run, start }).then(
    (text) =>
      view.append(
        el(
          "pre",
          omitted(text.omitted_context),
          el("span.muted", text.context),
          text.tokens.map(token),
          omitted(text.omitted_tokens),
        ),
      ),
    (error) => view.append(problem(error)),
  );
  return view;
}

function token(shown) {
  const tip = document.querySelector("#tip");
  const row = ({ id, text, logprob }) =>
    el(
      id === shown.id ? "tr.sampled" : "tr",
      el("td", JSON.stringify(text)),
      el("td.number.muted", id),
      el("td.number", logprob < -9000 ? "−∞" : logprob.toFixed(3)),
    );
  const open = ({ clientX, clientY }) => {
    const rows = shown.head.some(({ id }) => id === shown.id) ? shown.head : [...shown.head, shown];
    tip.replaceChildren(el("table", rows.map(row)));
    tip.hidden = false;
    tip.style.left = `${Math.min(clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
    tip.style.top = `${Math.max(0, Math.min(clientY + 16, innerHeight - tip.offsetHeight - 8))}px`;
  };
  const surprise = Math.min(Math.max(shown.logprob / DARKEST_LOGPROB, 0), 1);
  const events = { onmouseenter: open, onmouseleave: () => (tip.hidden = true) };
  return el("span.token", { ...events, style: { "--surprise": surprise } }, shown.text);
}
