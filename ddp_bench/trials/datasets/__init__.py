"""The datasets that we provide: synthetic tensors and image folders."""
