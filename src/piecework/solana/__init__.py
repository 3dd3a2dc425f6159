"""Markets backed by an SPL token, held in a vault on Solana. Needs, in a checkout: pip install '.[solana]'."""
