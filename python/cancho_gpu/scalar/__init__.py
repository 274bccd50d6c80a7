"""`cg.vectorize`: a compiler from Python functions of numbers to `.chx`."""
