"""The one road to the expensive function, and the record of what it did."""
