"""Llama with a mixture of experts for the MLP of some or all of its layers."""
