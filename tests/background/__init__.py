"""Background responses: their queue, their logs and their recovery from lost replicas."""
