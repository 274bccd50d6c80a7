"""The Python half of libascendcl: the table of operators, and what compiles a call of one.

Nothing else in the package imports it, and none of it is a Python API.
"""
