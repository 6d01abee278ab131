"""Files to tables. It knows nothing of items.

bytes       files (paths, addresses and text), downloads, limits
formats     formats (the reader for each suffix): delimited and workbooks by way of rows, records, columnar, matrices;
            regular (the quick way through delimited text)
the table   table, names, folders (many files as one)
a column    text, amounts, times, vectors
"""
