"""One training loop, its optimizers, and the devices that it runs on."""
