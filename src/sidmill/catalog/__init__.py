"""Files to items, vectors and interactions.

bytes to a table     source (addresses, text), grids (CSV, xlsx), records (JSON), tables, vectors (matrix files)
a table to items     items, by way of roles (which column is what), text, vectors and sources
a table to a log     interactions, by way of histories and times; split holds some out
items to vectors     embed, encoder and static (text), images, cache, sources (fusion), behaviour (the blend)
"""
