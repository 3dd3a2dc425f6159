"""Puts transactions in order, applies the rules, commits the log, and answers reads."""
