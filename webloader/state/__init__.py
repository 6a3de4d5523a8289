"""Positions in an epoch, how they are stored, and how a run goes on from them."""
