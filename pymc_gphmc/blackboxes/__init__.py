"""`blackbox`, which makes a function of NumPy arrays into an Op that a model can use.

Read `blackbox` first, and then `blackbox_op`.

- *Blackbox*: a user's function, wrapped so that it can be applied to a model's variables.
- *Result*: one array that the function returns. Its *key* is its name, or "" if it has none.
- *Invocation*: one use of the function. A call of a simulator may contain several.
- *Memo*: a cache of results, so that PyMC need not invoke the function at a visited point.
- *Rule*: a user's function that gives a result's shape from the arguments.
- *Emulation*: a function that answers for blackboxes with an emulator's predictions.
"""
