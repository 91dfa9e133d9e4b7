"""What the experts do on calibration tokens."""
