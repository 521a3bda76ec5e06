"""Triton kernels, each a function named after its file. Only CUDA builds of torch bring Triton, so they load late.

Triton reads annotations as instructions, so the kernels annotate their constants alone.
"""
