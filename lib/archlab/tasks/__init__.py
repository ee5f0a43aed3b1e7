"""What a model is trained to do. A task gives the loop its batches, a loss and a score."""
