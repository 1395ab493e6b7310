"""What a fit will cost, told before it starts."""
