"""From a record to a chat, through its template to tokens and targets."""
