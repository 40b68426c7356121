"""`LGA`, with prediction, serving and serialization of a fitted model."""
