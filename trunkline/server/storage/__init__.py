"""Responses and cached contents that clients store on the server."""
