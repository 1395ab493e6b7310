"""Fine-tune distilgpt2 with LoRA on one topic, and put a posterior on the adapters.

    python recipes/language_model.py

The text is that of texts.py: quotations on computers, and for another domain, songs and poems.
"""

import argparse
import time

import torch
from peft import LoraConfig, get_peft_model
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import linlap

import texts

parser = argparse.ArgumentParser(description=__doc__)
texts.add_folder_option(parser)
parser.add_argument("--sequences", type=int, default=32)
parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
parser.add_argument("--held-out", type=int, default=30, help="sequences of each domain")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--samples", type=int, default=16)
args = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")


def sequences(topic: str) -> torch.Tensor:
    pieces = tokenizer([text + "\n" for text in texts.read(args.fortunes, topic)])["input_ids"]
    return torch.tensor([token for ids in pieces for token in ids]).unfold(0, *[args.length] * 2)


computers, poems = sequences("computers"), sequences("songs-poems")[: args.held_out]
held_out, train = computers[-args.held_out :], computers[: -args.held_out][: args.sequences]
loader = DataLoader([{"input_ids": ids, "labels": ids} for ids in train], 8, shuffle=True)

base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=4, fan_in_fan_out=True))
optimiser = torch.optim.AdamW([value for value in model.parameters() if value.requires_grad], 3e-3)
for _ in range(args.epochs):
    for batch in loader:
        optimiser.zero_grad()
        model(**batch).loss.backward()
        optimiser.step()

start = time.process_time()
with torch.no_grad():
    for part in train.split(8):
        model.eval()(input_ids=part)
forward = time.process_time() - start

# The labels are the inputs, as Hugging Face has them. linlap shifts them as the model does.
start = time.process_time()
posterior = linlap.fit(model, loader, "classification", n_samples=args.samples)
passes = (time.process_time() - start) / forward
print(f"{posterior}\nfit: {passes:.0f} forward passes", flush=True)

signals: dict[str, list[float]] = {"plain entropy": [], "entropy": [], "mutual information": []}
for name, part in (("held out", held_out), ("poems", poems)):
    losses = []
    for ids in part.split(1):
        found = posterior.predict({"input_ids": ids})
        plain = found.plain()
        losses.append([-float(p.log_prob(ids).sum()) / (args.length - 1) for p in (plain, found)])
        by_position = plain.entropy, found.entropy, found.mutual_information
        for values, own in zip(signals.values(), by_position, strict=True):
            values.append(float(own.mean()))
    before, after = torch.tensor(losses).T
    error = (after - before).std() / len(after) ** 0.5
    print(
        f"NLL, {name}: plain {before.mean():.3f}, linlap {after.mean():.3f} +- {error:.3f} paired"
    )
is_poem = [0] * len(held_out) + [1] * len(poems)
for name, values in signals.items():
    print(f"AUROC by {name}: {roc_auc_score(is_poem, values):.3f}")
