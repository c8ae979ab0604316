"""Meshes and their axes' roles, rules, the Plan and its files."""
