"""Checking a market while trusting nothing that it says."""

from piecework.audit.auditor import AuditFailure, Auditor

__all__ = ["AuditFailure", "Auditor"]
