"""Calls that span the ranks of torch.distributed. They use the public functions on each rank's own tensors."""
