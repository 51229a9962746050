"""Works out which commands a bash script would run, and with what arguments and environment, without running any.

`parser` turns the text into the nodes of `syntax`, and `interpreter` follows them. Other programs are never started, so
their output and exit status are unknown. An unknown value is a marker that carries its reason (see `state`), and is an
error only if it reaches an option that matters. A construct that could change anything at all is refused at once.
"""
