"""The cost of a fit at ImageNet's shape: measured on stand-in images, then projected to GPUs.

    python -m benchmarks.scale.imagenet_cost --model resnet50.a1_in1k

The network is the real one, with 1,000 classes at 224 pixels. The stand-ins are crops of
scikit-learn's two photographs, labelled with the network's own guesses.
"""

import argparse
import time

import timm
import torch
from sklearn.datasets import load_sample_images
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import v2

import linlap

from benchmarks.timing import peak_gib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="resnet18.a1_in1k")
parser.add_argument("--samples", type=int, default=16)
parser.add_argument("--images", type=int, default=16)
args = parser.parse_args()

# What the projection assumes. None of it was measured.
IMAGES, ROWS_AN_IMAGE, SAMPLE_PASSES, MODE_PASSES = 1_281_167, 1.6, 3, 3  # rows, passes: as CIFAR's
FLOPS, MEMORY_BYTES, LINK_BYTES = 15e12, 1.5e12, 150e9  # a second: an A100 in float32, with NVLink
EXTRA_PASSES = 1.3  # of eight processes, over one's
CALL = 0.02  # seconds of Python and kernel launches in a product, however small its batch

torch.manual_seed(0)
model = timm.create_model(args.model, pretrained=True).eval()
config = timm.data.resolve_model_data_config(model)
prepare = v2.Compose([v2.RandomResizedCrop(224), v2.Normalize(config["mean"], config["std"])])
photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
x = torch.stack([prepare(photos[i % 2]) for i in range(args.images)])
with torch.no_grad(), FlopCounterMode(display=False) as counter:
    y = model(x).argmax(1)
forward = counter.get_total_flops() / len(x)

# Repeats make the set large enough for its rows to be thinned as a real one's are.
data = torch.utils.data.Subset(torch.utils.data.TensorDataset(x, y), [*range(len(x))] * 1000)
wall, cpu = time.perf_counter(), time.process_time()
found = linlap.estimate(model, data, "classification", n_samples=args.samples, solver="dual")
# From the wall clock to CPU time, in case the machine is shared.
busy = (time.process_time() - cpu) / (time.perf_counter() - wall)
row, mode = (
    busy * found.sample_pass_seconds / found.rows,
    busy * found.mode_pass_seconds / len(data),
)
peak = peak_gib()
print(f"{found.n_weights:,} weights, {forward / 1e9:.1f} GFLOP a forward pass")
print(f"a block of {found.block_rows} rows: {row * found.block_rows:.1f} s")
print(f"the mode: {mode:.2f} s an image")
print(f"peak memory {peak:.1f} GiB; the estimate of what the fit adds: {found.memory_gib:.1f} GiB")
setup = busy * found.setup_seconds / len(data)
days = IMAGES * (setup + SAMPLE_PASSES * ROWS_AN_IMAGE * row + MODE_PASSES * mode) / 86400
print(f"projected for {IMAGES:,} images on this CPU: {days:.0f} days")

weights, samples = found.n_weights, args.samples
block = min(1024, 2_000_000_000 // weights)
saved = []
with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
    model(x[:1])
activations = sum({t.data_ptr(): t.nbytes for t in saved if t.grad_fn is not None}.values())
batch = min(128, 2**31 // activations)
for gpus in (1, 8):
    # Seconds for a ring to add up one weight vector from each GPU.
    shared = 2 * (1 - 1 / gpus) * 4 * weights / LINK_BYTES

    def call(passes: float, vectors: float) -> float:
        """Seconds for a batch: its arithmetic or else the overhead, and its weight vectors."""
        return max(passes * forward * batch / FLOPS, CALL) + vectors * 4 * weights / MEMORY_BYTES

    # Each GPU has batches and blocks of its own. They add up the samples' steps after a block,
    # and the mode's after a batch.
    algebra = (2 * block + 4 * samples) * weights / FLOPS + 16 * weights / MEMORY_BYTES
    each_row = algebra + shared * samples / block
    # Outputs of this size are not kept, so every pass repeats the forward pass.
    sample_pass = call(1, 0) + call(3 * ROWS_AN_IMAGE, 0) + batch * ROWS_AN_IMAGE * each_row
    mode_pass = call(1, 0) + call(5, 20) + shared
    setup = 3 * call(1, 0)
    more = EXTRA_PASSES if gpus > 1 else 1
    parts = (setup, more * sample_pass, more * mode_pass)
    hours = [IMAGES / batch / gpus * part / 3600 for part in parts]
    total = hours[0] + SAMPLE_PASSES * hours[1] + MODE_PASSES * hours[2]
    print(
        f"projected for {gpus} GPU(s), in hours: set-up {hours[0]:.1f}, a pass for the samples "
        f"{hours[1]:.1f}, one for the mode {hours[2]:.1f}, the fit {total:.1f}"
    )
state = 4 * IMAGES * (1000 + ROWS_AN_IMAGE * samples) / 2**30
print(f"state of all examples {state:.1f} GiB, a block {4 * block * weights / 2**30:.1f} GiB")
