"""What particular engines and models need."""
