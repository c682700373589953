"""Everything that an exploration knows, as plain data, and the file format that stores it.

Read `loop_state` first. The packages `search` and `learning` compute each state from the last.

- The *loop* is `learning.loop.Loop`, which learns from one batch of calls and chooses the next.
- A *request* is a batch that the loop has asked for, and a call's *role* is why it was asked for.
- A *validation* compares q with p on one batch, before the emulator has learnt from that batch.
- An input's *feature* is the input, or its logarithm, divided by its spread under the prior.
- A *prior deviation* is that unit of spread: half the width of the prior's central 68%.
- A *document* is a state as nested dictionaries, lists and arrays, ready to be written to a file.
"""
