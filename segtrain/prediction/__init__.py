"""From a checkpoint and a picture to objects."""
