"""Fine-tune a fastai U-Net on all devices in mixed precision, and give the weights back.

    python examples/fine_tune.py images/ masks/ --classes 32 --attention

A mask has its image's name, with `_P` as in CamVid or without, and holds class numbers.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optax
from fastai.vision import all as fastai

import jaxseg

ENCODER = "layers.0"


def one_cycle(peak: float, steps: int) -> optax.GradientTransformation:
    """AdamW on a one-cycle schedule. As in fastai, biases and norms do not decay."""
    rate = optax.warmup_cosine_decay_schedule(peak / 25, peak, steps // 4, steps, peak / 1e5)
    return optax.adamw(rate, weight_decay=0.01, mask=lambda p: {k: p[k].ndim > 1 for k in p})


def fine_tune(
    learn: Any, epochs: Sequence[int] = (1, 10), rate: float = 1e-3, **options: Any
) -> list[dict[str, Any]]:
    """Train the decoder, then everything. `learn.model` ends with the best weights."""
    dls = learn.dls
    model = jaxseg.from_torch(learn.model, input_shape=dls.one_batch()[0].shape[1:])
    options = {"loss": jaxseg.losses.cross_entropy, "precision": "float16", **options}

    optimizer = one_cycle(rate, epochs[0] * len(dls.train))
    frozen = {"freeze": ENCODER, "train_norms": True}
    jaxseg.fit(model, optimizer, dls.train, epochs=epochs[0], **frozen, **options)

    steps = epochs[1] * len(dls.train)
    optimizers = {ENCODER: one_cycle(rate / 100, steps), "*": one_cycle(rate / 2, steps)}
    keep_best = {"validation": dls.valid, "monitor": "foreground_accuracy", "patience": 3}
    history = jaxseg.fit(model, optimizers, dls.train, epochs=epochs[1], **keep_best | options)

    learn.model.load_state_dict(jaxseg.to_torch(model))
    return history


def learner(images: Path, masks: Path, classes: int, encoder: Any, **options: Any) -> Any:
    """An ordinary `unet_learner`."""

    def mask_of(image: Path) -> Path:
        marked = masks / f"{image.stem}_P.png"
        return marked if marked.exists() else masks / f"{image.stem}.png"

    files = fastai.get_image_files(images)
    dls = fastai.SegmentationDataLoaders.from_label_func(
        images, files, mask_of, codes=range(classes), bs=2, seed=0, device="cpu", num_workers=0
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
    fine_tune(learn, (1, args.epochs))
    print("Wrote", learn.save(Path("fine-tuned").resolve()))


if __name__ == "__main__":
    main()
