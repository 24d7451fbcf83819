"""The dumps of dynamic (`dynamicemb`) tables: reading, checking, comparing and moving them by key."""
