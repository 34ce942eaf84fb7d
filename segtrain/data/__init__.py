"""From a folder of labelled pictures to batches."""
