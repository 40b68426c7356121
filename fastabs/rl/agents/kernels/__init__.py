"""The compiled parts of a linear agent: its approximator, policy, step size, initial value and update."""
