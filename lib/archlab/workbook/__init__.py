"""What drives studies and notebooks: the panel, widgets, saved figures and the notebook runner."""
