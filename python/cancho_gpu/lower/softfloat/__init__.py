"""IEEE floats in integer arithmetic, for the targets that lack f64 or promise too little of f32.

`fields` takes numbers apart and rounds results, `arithmetic` has the operations, and `doubles`
is the pass that puts them in place of a routine's f64 primitives.
"""
