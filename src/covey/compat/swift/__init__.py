"""ms-swift's command lines, files and plugins."""
