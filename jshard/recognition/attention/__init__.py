"""Attention, and the masks on its scores."""
