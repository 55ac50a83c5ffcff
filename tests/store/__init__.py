"""What is stored, for how long, and how it is erased: one suite over all the stores."""
