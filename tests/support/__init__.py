"""What several test files share. No test is collected from here."""
