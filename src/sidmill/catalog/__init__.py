"""Tables to items and to a log.

a table to items   items, by way of roles (which column is what), keys, totals, sources and images
a log to items     log_items
a table to a log   interactions, by way of reading (as an earlier log was), log_roles, histories, users, returns and
                   orders; log is the type, and split holds some out
both               columns (the usual names), filters, rules (today's and the first releases'), hashes
"""
