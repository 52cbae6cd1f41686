"""What is kept on disk: a model, and the folder of a run."""
