"""What happened op by op: where each tensor came from, what cut it from the graph, and where a NaN began.

Others use `Tracer`, or the `Recorder` that keeps every op, and read the frozen records of the module `facts`.
"""
