"""Delivers alerts to webhooks: signed, stored until they arrive, and under one id however often sent."""
