"""Python's own control flow in a trace: `for`, `while` and `if` become the dialect's.

The copy of a function runs code that is compiled from its rewritten syntax tree, in which each body
is a nested function. Where Python can decide, the bodies just run. Otherwise each is traced in a
region of the graph, and what it changed is merged where the paths meet, as in SSA form.

Each file imports only those below it:

    rewriting.py  rewrites a function's syntax tree into calls of its `Frame`
    frame.py      what rewritten code calls
    functions.py  `min`, `max` and the other builtins that branch
    loops.py      chooses to roll a loop, to peel it or to unroll it
    rolling.py    traces a loop's body until its carries are stable
    iterables.py  `range`, `zip` and their like, with a length that may be symbolic
    unions.py     operations on a value whose type depends on the data
    branches.py   traces both sides of a branch
    variables.py  a function's variables, with `break`, `continue` and `return` as one more
    merging.py    turns the values that differ between paths into tensors, and back
    regions.py    a block of the graph, whose effects are undone when it is left
    heap.py       finds and undoes the writes to Python's variables and containers
    liveness.py   which variables may still be read
    source.py     finds the syntax tree of a code object
"""
