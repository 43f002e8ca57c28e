"""The main job, end to end: a PyTorch U-Net, converted, segments a 4K image on 4 devices.

Run it with `make demo`, or as `python examples/demo.py FOLDER`. It needs no GPU and no download.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data, filters, morphology

import jaxseg
from jaxseg.converters.families.milesial import MilesialUNet

HEIGHT = 2160
WIDTH = 3840
DEVICES = 4
WIDTHS = (8, 16, 32, 64)
STEPS = 200
BATCH = 8
CROP = 80


def picture_and_labels() -> tuple[np.ndarray, np.ndarray]:
    """scikit-image's retina (CC0) enlarged to 4K, and its vessels as a ridge filter finds them."""
    picture = data.retina()[380:1028, 130:1282].astype(np.float32)
    ridges = filters.sato(picture[..., 1], sigmas=(2, 3, 5), mode="reflect")
    vessels = filters.apply_hysteresis_threshold(ridges, *np.quantile(ridges, [0.88, 0.97]))
    vessels = morphology.closing(vessels).astype(np.uint8) * 255
    # With even lighting and more contrast, half a minute of training is enough.
    lighting = filters.gaussian(picture, sigma=10, channel_axis=-1)
    picture = (picture.mean((0, 1)) + 3 * (picture - lighting)).clip(0, 255).astype(np.uint8)

    def enlarge(array: np.ndarray) -> np.ndarray:
        return np.array(Image.fromarray(array).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))

    return enlarge(picture), enlarge(vessels) > 127


def train(x: torch.Tensor, labels: torch.Tensor) -> torch.nn.Module:
    """Briefly train a narrow U-Net, laid out as milesial/Pytorch-UNet's is, on random crops."""
    torch.manual_seed(0)
    # On ops this small, threads that wait for each other crawl when the machine is busy.
    torch.set_num_threads(1)
    ups = WIDTHS[-2::-1]
    network = MilesialUNet(3, 2, [(width, width) for width in WIDTHS + ups], ups)
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
    generator = np.random.default_rng(0)
    for step in range(1, STEPS + 1):
        corners = generator.integers((HEIGHT - CROP, WIDTH - CROP), size=(BATCH, 2))
        crops = [np.s_[..., top : top + CROP, left : left + CROP] for top, left in corners]
        batch = torch.stack([x[crop] for crop in crops]).to(memory_format=torch.channels_last)
        target = torch.stack([labels[crop] for crop in crops])
        loss = F.cross_entropy(network(batch), target)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"  step {step} of {STEPS}, loss {loss.item():.3f}")
    return network.eval()


def run(folder: Path, command: str) -> None:
    """Show a jaxseg command, and run it on the CPU."""
    print(f"\n$ jaxseg {command}", flush=True)
    arguments = [sys.executable, "-m", "jaxseg", *command.split()]
    if code := subprocess.call(arguments, cwd=folder, env={**os.environ, "JAX_PLATFORMS": "cpu"}):
        sys.exit(code)


def show_halos(predictor: jaxseg.Predictor) -> None:
    """Compare the program that jaxseg hands to XLA with the one that XLA makes of it."""
    shape = (HEIGHT, WIDTH, 3)
    plan = predictor.plan(shape)
    given = predictor.lower(shape).as_text()
    permutes = plan.collectives["collective-permute"]
    print(
        f"\njaxseg hands XLA one program for the whole image, with "
        f"{given.count('sharding_constraint')} annotations and "
        f"{given.count('collective_permute')} exchanges.\n"
        f"XLA splits it over {DEVICES} devices, and inserts the halos of {plan.halos['xla']} "
        f"convolutions: {permutes['count']} collective permutes, "
        f"{permutes['bytes'] / 2**20:.1f} MiB a device."
    )


def main(folder: Path) -> None:
    start = time.monotonic()
    folder.mkdir(parents=True, exist_ok=True)
    picture, labels = picture_and_labels()
    Image.fromarray(picture).save(folder / "photo.png", compress_level=1)
    x = torch.from_numpy(picture).permute(2, 0, 1) / 255

    print("Training a small PyTorch U-Net to find the vessels in a retina")
    network = train(x, torch.from_numpy(labels).long())
    torch.save({**network.state_dict(), "mask_values": [0, 255]}, folder / "model.pth")

    run(folder, "convert model.pth --scale 1 --overwrite")
    outputs = "-o mask.png --overlay overlay.png --logits logits.npy --overwrite"
    # This is the route that GPUs take. Left to themselves, CPU devices have a faster one.
    run(folder, f"predict model.jaxseg photo.png {outputs} --devices {DEVICES} --halos xla")
    jaxseg.use_cpu_devices(DEVICES)
    model = jaxseg.load(folder / "model.jaxseg")
    alone, split = (jaxseg.Predictor(model, jax.devices()[:n], halos="xla") for n in (1, DEVICES))
    show_halos(split)
    one, several = (each.plan(picture.shape).bytes_per_device / 2**30 for each in (alone, split))

    print("\nRunning PyTorch on the whole image")
    with torch.no_grad():
        expected = network(x[None])[0].permute(1, 2, 0).numpy()
    error = np.abs(np.load(folder / "logits.npy") - expected).max() / np.abs(expected).max()
    mask = np.array(Image.open(folder / "mask.png")) == 255
    differing = np.count_nonzero(mask != expected.argmax(-1))
    print(
        f"\nAgreement with PyTorch  {1 - differing / mask.size:.4%} of {WIDTH}x{HEIGHT} pixels "
        f"({differing} differ)\n"
        f"Largest logit error     {error:.1e} of the largest logit\n"
        f"Memory per device       {several:.2f} GiB on {DEVICES} devices, {one:.2f} GiB on one\n"
        f"Overlay                 {folder / 'overlay.png'} ({mask.mean():.0%} is vessel)\n"
        f"Time                    {time.monotonic() - start:.0f} s"
    )
    if not error <= 1e-4:
        sys.exit("The logits differ from PyTorch's by more than 1e-4.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo-output"))
