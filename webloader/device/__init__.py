"""Converters and pipes: from arrays to tensors on a device. torch is imported only when one runs."""
