"""Runs exported ONNX encoders. Only the `text_export` subprocess imports torch."""
