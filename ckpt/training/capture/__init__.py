"""Takes a job's state apart, however it was handed over. Saves and loads both start here."""
