"""Names the code that a job runs: its libraries, their symbols, and its Python."""
