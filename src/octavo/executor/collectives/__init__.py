"""The exchanges between ranks, on torch.distributed."""
