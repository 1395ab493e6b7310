"""One file for each iteration, and the parts that several of them share."""
