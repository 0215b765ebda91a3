"""What a chosen model says: estimates, posteriors and predictions."""
