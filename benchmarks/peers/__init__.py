"""The peers, each as a producer and a consumer of no-op jobs, with durable settings."""
