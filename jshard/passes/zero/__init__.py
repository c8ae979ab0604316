"""ZeRO: gather each weight where it is needed, and add each gradient up."""
