"""Record what the experts do on calibration tokens."""
