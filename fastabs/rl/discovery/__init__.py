"""State abstraction without a library: a search over the variables that predict rewards and transitions."""
