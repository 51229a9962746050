"""From files to rows to prompt ids. Imports neither torch nor transformers."""
