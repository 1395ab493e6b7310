"""The cost of a CIFAR fit in forward passes, on one thread.

    python -m benchmarks.cifar.fit_cost --state out/state

Run it again with the same --state to go on. --peer needs the `bench` extra.
"""

import argparse
from pathlib import Path

import torch

import linlap

from benchmarks.cifar import resnets
from benchmarks.timing import forward_passes, peak_gib

parser = argparse.ArgumentParser(description=__doc__)
resnets.add_arguments(parser)
parser.add_argument("--limit", type=int, help="use only this many images")
parser.add_argument("--out", type=Path, help="save the posterior here")
parser.add_argument("--state", type=Path, help="keep the fit's progress here")
parser.add_argument("--tolerance", type=float)
parser.add_argument("--max-passes", type=float)
parser.add_argument("--float32", dest="mixed_precision", action="store_false")
parser.add_argument("--peer", action="store_true", help="also time laplace-torch's last layer")
args = parser.parse_args()

torch.set_num_threads(1)
model, (x, y) = resnets.network(args), resnets.images(args, "train", args.limit)
options = {
    name: vars(args)[name] for name in ("state", "tolerance", "max_passes", "mixed_precision")
}
with forward_passes(model, x) as cost:
    posterior = linlap.fit(model, (x, y), "classification", n_samples=32, **options)
peak = peak_gib()
print(posterior, *posterior.history, sep="\n")
print(f"fit: {cost.seconds:.0f} s = {cost.passes:.1f} forward passes, peak memory {peak:.2f} GiB")
if args.out:
    posterior.save(args.out)
if args.peer:
    from benchmarks.cifar import peers

    with forward_passes(model, x) as cost:
        peers.last_layer(model, (x, y))
    print(f"laplace-torch's last layer: {cost.seconds:.0f} s = {cost.passes:.1f} forward passes")
