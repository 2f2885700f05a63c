"""sparsekit against its peers. Run `python -m benchmarks [NAME ...]`."""
