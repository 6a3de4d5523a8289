"""What earlier releases stored, brought into today's formats as it is opened. Nothing else knows of them."""
