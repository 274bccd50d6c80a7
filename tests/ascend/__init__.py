"""The tests of libascendcl, through its C functions."""
