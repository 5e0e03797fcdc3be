"""What was measured: rows, verdicts, the recommendation and tunings."""
