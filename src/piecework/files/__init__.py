"""Readers and writers of users' files, and the front that runs a file through the batch engine."""
