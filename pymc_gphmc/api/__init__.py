"""What users call to get draws: `explore`, `Surrogate`, `Campaign` and the step methods."""
