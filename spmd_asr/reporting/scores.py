"""How scores are named and rounded in tables."""

from collections.abc import Collection, Mapping
from typing import Any

ROLES = {"eval": "validation", "test": "test"}
SCORES = {
    "wer": "WER (%)",
    "cer": "CER (%)",
    "exact_wer": "Exact WER (%)",
    "exact_cer": "Exact CER (%)",
    "bleu": "BLEU",
    "chrf": "chrF",
    "loss": "Loss",
}


def present(columns: Mapping[str, str], rows: Collection[Mapping[str, Any]]) -> dict[str, str]:
    """The columns for which some row has a value."""
    return {key: title for key, title in columns.items() if any(row.get(key) is not None for row in rows)}


def cell(results: Mapping[str, Any], key: str) -> str:
    if (value := results.get(key)) is None:
        return ""
    return f"{value:.4f}" if key.endswith("loss") else f"{value:.2f}" if key in SCORES else f"{value:,}"
