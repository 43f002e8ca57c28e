"""Computing a graph in overlapping tiles, with the answer that it gives whole.

A *pass* is one trip over all the tiles, for a part of the graph. `planner` cuts the graph into
`passes`, `fitting` makes their tiles small enough, and `program` runs them. What a later pass needs
waits on the host, and each device takes one `tile` at a time.
"""
