"""Turns a recorded call into ONNX, rewrites it and cuts it into segments. Alone in knowing ONNX."""
