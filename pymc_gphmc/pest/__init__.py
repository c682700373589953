"""PEST's file formats, as the manual of PEST++ 5.2 specifies them. Nothing here knows PyMC.

Read `text` first. Names ignore case, and are kept in lower case.

- A *template* is an input file of a program, with named *spaces* in which numbers are written.
- An *instruction file* says where the *observations*, or named outputs, lie in an output file.
- A *control file* lists the parameters, the observed values, the command and those files.
- A *marker* is the character that encloses a space's name, or a text that instructions look for.
"""
