"""The wording of every finding. Each function turns evidence into a `Finding`, and none runs a check."""
