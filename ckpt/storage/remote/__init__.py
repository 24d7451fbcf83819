"""Object stores and other fsspec file systems: S3, Google and Azure, and the policy for retries."""
