"""Read runs as users have them: in data frames, arrays and text files.

Read `table` first. Its `read_table` gets the cells of a file (`delimited`), parses them
(`numbers`), finds each input's and output's column (`columns`) and lines up two tables (`pairing`).

- *Pair*: a table of inputs together with a separate table of outputs.
- *Place*: the index of a column or a line. For rows, `places` are descriptions for messages.
- *Bare table*: a table with no header, whose columns have only their order.
- *Run number*: the entry in the column `run`, which identifies a run that a user was asked to make.
- *Fill value*: a code, such as -9999, that a solver writes for a missing output.
"""
