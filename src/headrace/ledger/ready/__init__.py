"""What each kind of take could have now.

A change to a table only marks rows. An index looks at its marked rows when it is next needed, a slice at a time, so a
write costs the same however many indexes there are, and a new index holds nobody up.
"""
