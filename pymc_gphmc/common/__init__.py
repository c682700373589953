"""What every part shares: types, errors, messages and the differences between PyMC's versions."""
