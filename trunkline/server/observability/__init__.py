"""Request statistics, metrics, the usage log and the dashboard."""
