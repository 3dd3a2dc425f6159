"""Payloads, results and reasons as a page shows them. Strangers wrote them, and they can be of any size."""

from piecework.dashboard.evidence.items import EvidenceItem, gather, inputs_of

__all__ = ["EvidenceItem", "gather", "inputs_of"]
