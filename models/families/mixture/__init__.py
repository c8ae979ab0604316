"""Llama with a mixture of experts for its MLP, as Mixtral and Qwen3-MoE are."""
