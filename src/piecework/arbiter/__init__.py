"""An arbiter that needs no person: it redoes each disputed job, and votes."""
