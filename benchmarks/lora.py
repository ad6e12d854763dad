"""LoRA as in docs/extending.md, and its merged export's answers in transformers beside ours."""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from torchvision.datasets import ImageFolder

import swin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/ and val/")
    parser.add_argument("--weights", default="microsoft/swin-tiny-patch4-window7-224")
    args = parser.parse_args()
    classes = ImageFolder(args.data / "val").classes
    torch.manual_seed(0)
    lora = peft.get_peft_model(
        swin.load_model(args.weights, num_classes=len(classes)),
        peft.LoraConfig(r=8, lora_alpha=16, target_modules=["qkv"], modules_to_save=["head"]),
    )
    with tempfile.TemporaryDirectory() as folder:
        opts = {"TRAIN.BASE_LR": 1e-3}
        run = swin.train("finetune", opts, data=args.data, model=lora, output=folder)
        batches = torch.utils.data.DataLoader(ImageFolder(args.data / "val", lora.transform), 8)
        with torch.no_grad():
            ours = torch.cat([lora(pixels) for pixels, _ in batches])
            swin.export(lora.merge_and_unload(), "hf", f"{folder}/merged")
            peer = transformers.AutoModelForImageClassification.from_pretrained(f"{folder}/merged")
            theirs = torch.cat([peer(pixels).logits for pixels, _ in batches])

    same = (ours.argmax(1) == theirs.argmax(1)).sum()
    print(f"top-1 after the last update: {run.metrics[-1]['top1']:.2f}%")
    print(f"transformers gives the unmerged model's class for {same} of {len(ours)} images")
    print(f"the largest difference in a logit is {(ours - theirs).abs().max():.1e}")


if __name__ == "__main__":
    main()
