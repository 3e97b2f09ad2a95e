"""What users send and get: captures, requests, trajectories and other replies."""
