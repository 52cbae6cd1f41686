"""Faster ways to run a function of tensors."""
