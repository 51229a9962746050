"""Turns a run's data into prompts, without importing torch or transformers. The modules form a pipeline:

1. `source`: the settings that say where the rows are.
2. `reading`: finds the files or objects, and reads their rows with `readers`.
3. `normalize`: renames and transforms the columns, and builds each row's prompt.
4. `rows`: mixes the sources, and sets the held-out rows apart.
5. `prompts`: checks lengths, shuffles and tokenises.
"""
