"""The log and the tables, on SQLite or PostgreSQL. No rule lives here."""
