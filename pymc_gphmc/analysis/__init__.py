"""What users call once they have draws: `report`, `forecast` and `sensitivity`."""
