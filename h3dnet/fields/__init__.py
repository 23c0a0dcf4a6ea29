"""Signed distance fields and the networks that represent them."""
