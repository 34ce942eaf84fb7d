"""Planning and running a training run."""
