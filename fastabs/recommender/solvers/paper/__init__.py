"""The paper's training, and the baselines that it compares with."""
