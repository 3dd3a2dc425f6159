"""Checking a market while trusting nothing that it says."""

from piecework.engine.audit.auditor import Auditor
from piecework.engine.audit.failure import AuditFailure

__all__ = ["AuditFailure", "Auditor"]
