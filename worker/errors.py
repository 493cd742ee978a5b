"""Failures whose message is fit to show as it is. Any other exception is a bug."""


class SparkError(Exception):
    """A node, the cluster or a check failed."""


class InputError(SparkError):
    """What the user asked for is wrong."""
