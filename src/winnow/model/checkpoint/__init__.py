"""Describe how a checkpoint stores its tensors: headers, names, quantisation and lazy reading."""
