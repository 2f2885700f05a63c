"""HDF5. Importing anything here imports h5py, so the rest of the package does so only on use."""
