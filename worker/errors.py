"""Failures whose message is fit to show as it is. Any other exception is a bug."""


class SparkError(Exception):
    """A node, the cluster or a check failed."""

    def within(self, where: str) -> "SparkError":
        return (InputError if isinstance(self, InputError) else SparkError)(f"{where}: {self}")


class InputError(SparkError):
    """What the user asked for is wrong."""
