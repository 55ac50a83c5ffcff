"""Turns that outlive their connection: their queue, their log, and their recovery when a replica is lost."""
