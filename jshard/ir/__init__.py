"""The traced program, and the table of what each primitive does to dimensions."""
