"""What `jshard train` does: from flags to a model, a plan, data and a run."""
