"""Markets in this process, for tests."""

from piecework.testing.funded import FundedSandbox
from piecework.testing.sandbox import Sandbox

__all__ = ["FundedSandbox", "Sandbox"]
