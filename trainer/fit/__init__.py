"""Training each detector, and setting its thresholds. It may import `data`."""
