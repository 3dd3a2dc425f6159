"""Orders transactions, applies the rules, commits the log, and answers reads."""
