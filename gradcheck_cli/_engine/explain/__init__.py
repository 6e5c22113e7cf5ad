"""The costly part of a finding: its element, its cause, and remedies that were tried. It decides no verdict."""
