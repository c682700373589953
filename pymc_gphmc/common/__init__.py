"""What every part shares: types, errors, messages and the differences between PyMC's versions.

The modules can be read in any order. Start with `errors`, which defines the errors that stop the
work instead of counting as a failed call. A *document* (`documents`) is the plain data from which a
file is written: nested dictionaries and lists of numbers, text and arrays.
"""
