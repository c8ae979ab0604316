"""A traced gradient as a graph, with all that does not depend on the choices."""
