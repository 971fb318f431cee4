"""The report as HTML that needs no other file and no script. All that comes from the data is escaped."""

import base64
import html
from collections.abc import Iterable, Sequence

from spmd_asr.input_pipeline.audio import UnreadableAudioError
from spmd_asr.inspection import findings
from spmd_asr.inspection.figures import Figures
from spmd_asr.inspection.places import without_keys
from spmd_asr.inspection.plots import histogram
from spmd_asr.inspection.specimens import Specimen

_PLOTS = {"seconds": "Clips by seconds", "tokens": "Clips by tokens"}
# Scoped, and without a colour for plain text, as a notebook has its own theme.
_STYLE = """
.spmd-asr { font: 14px/1.45 system-ui, sans-serif; max-width: 64rem; margin: auto; overflow-wrap: anywhere }
.spmd-asr table { border-collapse: collapse; width: 100%; margin: 1em 0 }
.spmd-asr th, .spmd-asr td { text-align: start; vertical-align: top; padding: .35em .6em; border-top: 1px solid #8884 }
.spmd-asr th { width: 11em }
.spmd-asr .warning th { color: #c2570c }
.spmd-asr .player { width: 300px }
.spmd-asr .transcript { white-space: pre-wrap }
.spmd-asr small, .spmd-asr li { opacity: .75; font-size: 12px }
.spmd-asr summary { cursor: pointer }
.spmd-asr svg { max-width: 100%; margin-right: 2em }
"""


def document(body: str) -> str:
    policy = "default-src 'none'; style-src 'unsafe-inline'; media-src data:"
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><title>Data report</title></head><body>{body}</body></html>\n'
    )


def fragment(figures: Figures, specimens: Sequence[Sequence[Specimen]]) -> str:
    parts = ["<h2>All sets</h2>", _table(findings.of_all(figures))] if len(figures["sets"]) > 1 else []
    for one, chosen in zip(figures["sets"], specimens, strict=True):
        parts += [
            f"<h2>{_text(one['name'])}</h2><small>{_text(one['path'])}</small>",
            _table(findings.of_one_set(one)),
            *(histogram(title, one[key]) for key, title in _PLOTS.items() if one.get(key)),
            f"<table>{''.join(map(_specimen, chosen))}</table>",
        ]
    # The classes keep a notebook's MathJax from reading dollar signs as formulas.
    start = f'<div class="spmd-asr tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>'
    return "\n".join([start, *parts, "</div>"])


def _table(found: Iterable[findings.Finding]) -> str:
    rows = []
    for finding in found:
        cell = _text(finding.text)
        if finding.details:
            lines = [*finding.details, *([f"and {finding.more:,} more"] if finding.more else [])]
            items = "".join(f"<li>{_text(line)}</li>" for line in lines)
            cell = f"<details><summary>{cell}</summary><ul>{items}</ul></details>"
        kind = ' class="warning"' if finding.warning else ""
        rows.append(f"<tr{kind}><th>{finding.label}</th><td>{cell}</td></tr>")
    return f"<table>{''.join(rows)}</table>"


def _specimen(specimen: Specimen) -> str:
    utterance = specimen.clip.utterance
    try:
        player = f'<audio controls src="data:audio/flac;base64,{base64.b64encode(specimen.flac()).decode()}"></audio>'
    except UnreadableAudioError as error:
        player = _text(without_keys(str(error)))
    facts = f"{specimen.why} · {utterance.duration:.2f} s · {utterance.language} · {specimen.where}"
    transcript = f'<div class="transcript" dir="auto">{_text(utterance.text)}</div>'
    return f'<tr><td class="player">{player}</td><td>{transcript}<small>{_text(facts)}</small></td></tr>'


def _text(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return html.escape(text.encode(errors="replace").decode())
