"""One worker process: it follows the supervisor's orders, and reports to it."""
