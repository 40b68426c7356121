"""Off-policy evaluation: policies, estimators, confidence intervals and reports."""
