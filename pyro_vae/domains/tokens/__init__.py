"""Strings and other rows of tokens, and their decoder."""

from .decoder import Tokens
from .domain import TokenDomain

__all__ = ["TokenDomain", "Tokens"]
