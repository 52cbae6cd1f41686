"""What is asked of a model. All of it is learned by running `model` and `guide`."""
