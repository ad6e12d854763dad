"""The recipe of transformers' image-classification example, as a bare loop. Prints top-1.

It evaluates once and saves once, where the example does both after each epoch.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

EPOCHS, BATCH, LR = 3, 8, 5e-5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("weights")
    parser.add_argument("data", type=Path)
    parser.add_argument("seed", type=int)
    args = parser.parse_args()
    torch.manual_seed(args.seed)

    processor = transformers.AutoImageProcessor.from_pretrained(args.weights)
    size = processor.size["height"], processor.size["width"]
    ending = [
        transforms.ToTensor(),
        transforms.Normalize(processor.image_mean, processor.image_std),
    ]
    starts = {
        "train": [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()],
        "val": [transforms.Resize(size), transforms.CenterCrop(size)],
    }
    train, val = (
        ImageFolder(args.data / name, transforms.Compose([*start, *ending]))
        for name, start in starts.items()
    )
    model = transformers.AutoModelForImageClassification.from_pretrained(
        args.weights, num_labels=len(train.classes), ignore_mismatched_sizes=True
    ).train()
    batches = DataLoader(train, BATCH, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for images, labels in batches:
            model(images, labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    model.eval()
    with torch.inference_mode():
        hits = [model(x).logits.argmax(1) == y for x, y in DataLoader(val, BATCH)]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
    print(100 * torch.cat(hits).double().mean().item())


if __name__ == "__main__":
    main()
