"""The recipe, the fitted parts as plain data, and the model file."""
