"""Coding agents on a fleet of simulated GPU engines, through the gateway and through another router."""
