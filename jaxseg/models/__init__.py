"""The public layers, `UNet`, and the model that runs an imported graph."""
