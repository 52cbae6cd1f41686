"""The contract that every prior, encoder and decoder keeps, and what the built-in ones share."""
