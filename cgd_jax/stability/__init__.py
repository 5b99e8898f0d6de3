"""Flows and discrete steps: Jacobians, verdicts, critical rates and gain design."""
