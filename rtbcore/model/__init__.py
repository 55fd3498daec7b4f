"""The data model: logs, campaigns, requests, money and clicks."""
