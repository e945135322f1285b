"""Health checks, the status route, Prometheus metrics and the status page. They run in the API process."""
