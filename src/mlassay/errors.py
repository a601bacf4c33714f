"""Faults that are not the compiler's. Each message is complete, and is shown without a traceback.

Before the first test, or in a command, one of these ends the run with exit code 4. Inside a test
it makes the outcome `error`, which no list can excuse.
"""


class MlassayError(Exception):
    """A fault of the case, the config, the harness or the machine."""

    def gist(self, config: object) -> str:
        """Return the first line, without the path of the config that it is about."""
        return str(self).removeprefix(f"{config}: ").splitlines()[0]


class UnfitError(MlassayError):
    """What was asked for cannot be done with this config, these arguments or this machine."""


class BadFileError(MlassayError):
    """A file is absent, damaged or malformed."""


class OptionalFileError(MlassayError):
    """A file that a checkout need not have is absent: a remote file, Git LFS data, real weights."""


class NoDeviceError(UnfitError):
    """A config compiles, but its device is absent or does not work."""
