"""The graph compiler: rewrites a bundle's ONNX graphs for a device and precision, without torch."""
