"""What a posterior predicts with, and how it is calibrated, compressed and served."""
