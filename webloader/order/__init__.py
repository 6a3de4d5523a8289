"""What comes when: dealing, shuffling, positions and agreement between ranks."""
