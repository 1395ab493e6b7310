"""A private copy of a network, and products with its Jacobian. It knows of no posterior."""
