"""Click logs, their readers and the synthetic day."""
