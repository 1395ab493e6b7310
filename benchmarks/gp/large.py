"""The recipe gp_large.py, and then GPyTorch's SVGP with the same data, kernel and time.

    python -m benchmarks.gp.large --size 2000000

It takes the recipe's options, and needs the `bench` extra.
"""

import time

import torch

import linlap

from benchmarks.gp import peers
from benchmarks.timing import peak_gib
from recipes.gp_large import args, kernel, noise_std, x, x_test, y, y_test  # which runs it

peak = torch.cuda.max_memory_allocated() / 2**30 if x.is_cuda else peak_gib()
print(f"  peak memory: {peak:.2f} GiB", flush=True)

start = time.perf_counter()
model = peers.SVGP(kernel, x, 1024).fit(x, y, noise_std**2, 60 * args.minutes)
mean, variance = (part.cpu() for part in model.moments(x_test))
noise = linlap.likelihoods.Gaussian(noise_std)
marginals = linlap.Prediction(mean, mean.new_zeros(2, len(mean)), noise, known_variance=variance)
scores = linlap.metrics.score(marginals, y_test.cpu()).linlap
print(f"SVGP: {model.steps} steps, {time.perf_counter() - start:.0f} s with the predictions")
print(*(f"  {name} {scores[name]:.4f}" for name in ("rmse", "nll", "coverage")))
