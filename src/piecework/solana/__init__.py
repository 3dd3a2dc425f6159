"""Markets backed by an SPL token, held in a vault on Solana. Needs the extra: pip install 'piecework[solana]'."""
