"""`jit` and `compile` of NumPy functions: a copy of the function runs on tracers.

A *real* value is one of the running program. Traced code holds a constant, a tracer or a proxy in
its place. A trace yields a graph, *guards* that tell whether a later call may reuse it, and code
that replays the function's writes. A step that can be neither guarded nor replayed is a *graph
break*, and a function that has one is traced *live*, at every call.

Each file imports only those below it:

    live.py        the trace that runs its graph at every graph break
    tracing.py     one trace from start to end, and retracing
    results.py     generates the code that replays writes and builds the result
    watcher.py     chooses the stand-in and the guard for each real value
    calls.py       what calling a function, a class or a builtin does
    gradient.py    the function that `tenjit.grad` makes
    flow/          loops and branches
    proxies.py     the stand-ins for objects, and Python's attribute rules
    containers.py  what the trace knows of a list, a dict or a namespace
    state.py       what the trace knows of any object
    inputs.py      the graph's inputs and symbols
    library.py     which library functions are pure
    program.py     runs a compiled graph for a call
    guards.py      generates the guard function
"""
