"""From folders of images and masks, or a user's loader, to batches.

`pairing.py` matches the files by name. `examples.py` and its subclasses in `mask_pairs.py` and
`image_pairs.py` check and read each pair, and `dataset.py` and `loader.py` make batches of them.
"""
