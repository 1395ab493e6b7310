"""The generalised Gauss-Newton matrix G'G, as the operator G that the solvers take."""
