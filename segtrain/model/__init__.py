"""The stock Mask R-CNN and the two engines that run it."""
