"""The linearised network on its training data: a Gaussian linear model, with its prior."""
