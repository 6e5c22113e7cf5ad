"""The bundled case files: `*_cases.py` pass, and `*_faults.py` hold the known ways to get each op wrong."""
