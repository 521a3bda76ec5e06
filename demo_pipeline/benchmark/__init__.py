"""Times full-size architectures, prompt to PIL image, against diffusers and the plain TensorRT recipe."""
