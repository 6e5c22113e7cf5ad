"""Finding the one edit that makes a wrong gradient right. Others use `search.find_repair` and the types of `files`."""
