"""`prepare`, and the solves that give samples, hyper-parameters and the evidence."""
