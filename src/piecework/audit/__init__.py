"""Checking a market while trusting nothing that it says."""

from piecework.audit.auditor import Auditor
from piecework.audit.failure import AuditFailure

__all__ = ["AuditFailure", "Auditor"]
