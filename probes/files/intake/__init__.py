"""Takes what `analyze` is given apart: folders, archives, encodings. The readers are in `files/`."""
