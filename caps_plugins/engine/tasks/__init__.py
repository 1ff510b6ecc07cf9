"""Tasks: a network with its losses, input pipeline, inference, figures and ONNX graph."""
