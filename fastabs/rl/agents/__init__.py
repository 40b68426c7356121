"""The linear agent, its update rules, and warm starts."""
