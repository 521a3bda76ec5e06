"""What `accelerate` attaches to a pipeline and its components."""
