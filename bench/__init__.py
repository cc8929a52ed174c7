"""Benchmarks of torch_cdist_safe beside its peers. Run `python -m bench --help` from the root of the checkout."""
