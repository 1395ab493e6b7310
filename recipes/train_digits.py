"""Train one of the two small ResNets that ship with linlap, on scikit-learn's digits.

python recipes/train_digits.py --out digits.safetensors
python recipes/train_digits.py --out digits-no-norm.safetensors --no-batch-norm --epochs 150
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from linlap import models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--no-batch-norm", dest="batch_norm", action="store_false")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

(x, y), (x_test, y_test) = models.digits_data()
torch.manual_seed(args.seed)
model = models.digits_resnet(batch_norm=args.batch_norm)
optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
steps = len(x) // 50
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=args.epochs * steps)
for _ in range(args.epochs):
    for batch in torch.randperm(len(x)).split(50):
        optimiser.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimiser.step()
        schedule.step()

save_file(model.state_dict(), args.out)
for split, images, labels in (("training", x, y), ("test", x_test, y_test)):
    print(f"{split} accuracy {(model.eval()(images).argmax(1) == labels).float().mean():.4f}")
