"""Checks that any Singer tap keeps the promises that a target relies on. It runs the tap's real executable.

Read `suite` (the checks), `runs`, `program` and `messages`. The other modules each serve one or two checks.
"""

from lakehouse_kit.conformance.suite import CHECKS, Finding, Suite

__all__ = ["CHECKS", "Finding", "Suite"]
