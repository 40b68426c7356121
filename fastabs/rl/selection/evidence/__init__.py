"""Predictive evidence for a set of state variables, shared by the default criterion and by discovery."""
