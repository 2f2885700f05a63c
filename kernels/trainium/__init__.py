"""AWS Trainium: NKI kernels, the host code that feeds them, and a NumPy model of the chip."""
