"""The state, the loss, batches and the train step."""
