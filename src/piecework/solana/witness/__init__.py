"""A witness: it works out the balances for itself, signs a root that has them, and vetoes any other."""

from piecework.solana.witness.witness import Witness, witnessing

__all__ = ["Witness", "witnessing"]
