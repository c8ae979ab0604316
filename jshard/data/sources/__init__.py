"""Files in any format, and the records in them."""
