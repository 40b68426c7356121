"""Policy search: augmented random search, the natural policy gradient, and a race between them."""
