"""A trained model as a file for an ONNX runtime, or for torchvision alone."""
