"""Options (temporally extended actions), and the agent that learns a policy over them."""
