"""The report: one HTML page that loads nothing and runs nothing, with a section for each stratum."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from rollstitch.evidence.analysis import Figures, figures
from rollstitch.evidence.document import Evidence
from rollstitch.evidence.plots import Bar, bars, risk_columns, text
from rollstitch.evidence.requests import Tabulation
from rollstitch.evidence.schema import Grains, Stratum, length, parts
from rollstitch.records.validation import validated

_MOST_BARS = 16
_STYLE = """
:root{color-scheme:light dark;--ink:#1c2330;--soft:#5a6577;--page:#f5f6f8;--card:#fff;--line:#e1e5eb;
--main:#4477aa;--good:#2a9d78;--bad:#d1603d}
@media(prefers-color-scheme:dark){:root{--ink:#e6e9ef;--soft:#9aa5b6;--page:#14181f;--card:#1d232d;--line:#303947}}
body{margin:0 auto;max-width:1160px;padding:28px 20px;font:15px/1.45 system-ui,sans-serif;color:var(--ink);
background:var(--page);overflow-wrap:anywhere}
h1{margin:0;font-size:26px}h2{margin:36px 0 2px;font-size:20px}h3{margin:0;font-size:15px}
p{margin:2px 0 12px;color:var(--soft);font-size:13px}code{color:var(--ink)}
dl,.plots{display:grid;gap:12px;margin:12px 0}dl{grid-template-columns:repeat(auto-fit,minmax(130px,1fr))}
.plots{grid-template-columns:repeat(auto-fit,minmax(min(440px,100%),1fr))}
dl div,figure{margin:0;padding:14px 16px;background:var(--card);border:1px solid var(--line);border-radius:8px;
break-inside:avoid}
dt{color:var(--soft);font-size:13px}dd{margin:0;font-size:22px;font-weight:600}
svg{display:block;width:100%;font-size:12px;fill:var(--ink)}.note{fill:var(--soft)}.track{fill:var(--page)}
.axis{stroke:var(--soft)}.grid{stroke:var(--line)}
.main{fill:var(--main);color:var(--main)}.good{fill:var(--good);color:var(--good)}.bad{fill:var(--bad);color:var(--bad)}
"""
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; base-uri 'none'; form-action 'none'"
_LEGEND = '<b class="main">■</b> continuing <b class="good">■</b> ended <b class="bad">■</b> cut short'


def report(evidence: Evidence, horizon: int) -> str:
    request = validated(Tabulation, {"evidence": evidence, "horizon": horizon})
    sections = "".join(map(_section, request.evidence.strata, figures(request)))
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>Evidence report</title><style>{_STYLE}</style></head><body><h1>Evidence report</h1>"
        f"<p>From the document with SHA-256 <code>{request.evidence.sha256}</code></p>{sections}</body></html>\n"
    )


def _section(stratum: Stratum, found: Figures) -> str:
    tables, scenes = stratum.tables, found.all_steps_by_scene
    facts = {"store": stratum.store_id, "run": stratum.run, **parts(stratum.criteria)}
    about = " · ".join(f"{name} <code>{text(value)}</code>" for name, value in facts.items() if value is not None)
    tiles = {
        "Scenes": length(tables.scenes),
        "Rollouts": length(tables.rollouts),
        "Masked": sum(tables.rollouts.masked),
        "Left out, unsealed": length(tables.left_out),
        "Calls allocated": length(tables.candidates),
        "Calls trained": sum(scenes.trained),
        "Calls failed": sum(scenes.failed),
    }
    totals = "".join(f"<div><dt>{name}</dt><dd>{count:,}</dd></div>" for name, count in tiles.items())
    plots = _mask_reasons(tables), _yields(found), _rewards(tables, found), _risk_set(found)
    return (
        f"<section><h2><bdi>{text(stratum.cohort_label)}</bdi> · <bdi>{text(stratum.stage)}</bdi></h2><p>{about}</p>"
        f'<dl>{totals}</dl><div class="plots">{"".join(plots)}</div></section>'
    )


def _mask_reasons(tables: Grains) -> str:
    total = length(tables.rollouts)
    ranked = Counter(tables.mask_reasons.code).most_common()
    rows = [Bar(code, count, f"{count:,} ({count / total:.1%})") for code, count in ranked]
    about = "A full bar is every masked rollout; the percentage is of all. One may have several reasons."
    masked = sum(tables.rollouts.masked)
    return _bar_figure("Mask reasons", about if masked else "No rollout was masked.", rows, "bad", masked)


def _yields(found: Figures) -> str:
    by_family = defaultdict(list)
    for family, value in zip(found.family_by_scene.family, found.family_by_scene.yield_, strict=True):
        by_family[family].append(value)
    means = sorted((-fmean(values), family, len(values)) for family, values in by_family.items())
    rows = [Bar(family, -value, f"{-value:.1%}, {_counted(scenes, 'scene')}") for value, family, scenes in means]
    about = "Trained calls over all that were allocated, averaged over scenes." if rows else "No call was allocated."
    return _bar_figure("Yield by family", about, rows, "good", 1)


def _rewards(tables: Grains, found: Figures) -> str:
    scenes = found.all_steps_by_scene
    names = (scene_id.removeprefix("task:") for scene_id in tables.scenes.scene_id)
    every = list(zip(names, scenes.mean_reward, scenes.rewarded_rollouts, strict=True))
    known = sorted((-mean, name, count) for name, mean, count in every if mean is not None)
    rows = [Bar(name, -mean, f"{-mean:.3g}, {_counted(count, 'rollout')}") for mean, name, count in known]
    about = "Mean over the rollouts that have a reward, masked ones included."
    if len(every) <= _MOST_BARS:
        rows += [Bar(name, None, "no reward") for name, mean, _ in every if mean is None]
    elif len(known) < len(every):
        about += f" No reward in {_counted(len(every) - len(known), 'scene')}."
    return _bar_figure("Reward by task", about, rows, "main")


def _risk_set(found: Figures) -> str:
    risk = found.risk_set
    if not risk.at_risk[0]:
        return _figure("Risk set", "There is no chain.", "")
    about = f"Chains at risk at each step: {_LEGEND}. {risk.continuing[-1]:,} pass the horizon of {len(risk.step):,}."
    return _figure("Risk set", about, risk_columns(risk))


def _bar_figure(title: str, about: str, rows: Sequence[Bar], tone: str, least_top: float = 0) -> str:
    if len(rows) > _MOST_BARS:
        half = _MOST_BARS // 2
        about += f" The {half} highest and lowest are shown."
        rows = [*rows[:half], Bar(f"{len(rows) - _MOST_BARS:,} more", None, ""), *rows[-half:]]
    return _figure(title, about, bars(title, rows, tone, least_top) if rows else "")


def _figure(title: str, about: str, plot: str) -> str:
    return f"<figure><figcaption><h3>{title}</h3><p>{about}</p></figcaption>{plot}</figure>"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
