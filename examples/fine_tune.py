"""Fine-tune a fastai U-Net with every image split over all devices. One line does that.

    python examples/fine_tune.py images/ masks/ --classes 32 --attention

A mask has its image's name, with `_P` as in CamVid or without, and holds class numbers.
"""

import argparse
from pathlib import Path
from typing import Any

from fastai.vision import all as fastai

import jaxseg


def fine_tune(learn: Any, epochs: int) -> None:
    """Train the decoder, then everything. `learn.model` ends with the best weights."""
    callbacks = [fastai.EarlyStoppingCallback(patience=5), fastai.SaveModelCallback()]
    learn.fine_tune(epochs, freeze_epochs=1, cbs=callbacks)


def learner(images: Path, masks: Path, classes: int, encoder: Any, **options: Any) -> Any:
    """An ordinary `unet_learner`."""

    def mask_of(image: Path) -> Path:
        marked = masks / f"{image.stem}_P.png"
        return marked if marked.exists() else masks / f"{image.stem}.png"

    files = fastai.get_image_files(images)
    dls = fastai.SegmentationDataLoaders.from_label_func(
        images, files, mask_of, codes=range(classes), bs=2, seed=0
    )
    return fastai.unet_learner(dls, encoder, n_out=classes, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--attention", action="store_true", help="add self-attention and Mish")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    fancy = {"self_attention": True, "act_cls": fastai.Mish} if args.attention else {}
    learn = learner(args.images, args.masks, args.classes, fastai.resnet34, **fancy)
    learn.model = jaxseg.SpatialParallel(learn.model)
    fine_tune(learn.to_fp16(), args.epochs)
    print("Wrote", learn.save(Path("fine-tuned").resolve()))


if __name__ == "__main__":
    main()
