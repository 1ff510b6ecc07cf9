"""Export to safetensors and ONNX."""
