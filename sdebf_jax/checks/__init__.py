"""Whether a model applies, and how firm a ranking is."""
