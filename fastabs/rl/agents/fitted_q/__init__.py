"""Offline reinforcement learning by fitted Q-iteration."""
