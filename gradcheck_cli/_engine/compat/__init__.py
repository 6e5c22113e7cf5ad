"""What we assume of torch beyond its public API: private names, the names of ops and the texts of errors."""
