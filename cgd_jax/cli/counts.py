"""An absl flag for a count, which may be written as 1e4."""

from absl import flags

flags.disclaim_key_flags()  # so that a flag is listed under the module that asks for it


class _CountParser(flags.IntegerParser):
    def convert(self, argument: str | int) -> int:
        if not (number := float(argument)).is_integer():
            raise ValueError(f"{argument} is not a whole number")
        return int(number)


def define_count(
    name: str, default: int, purpose: str, least: int = 1, options: flags.FlagValues = flags.FLAGS
) -> flags.FlagHolder[int]:
    """Define `--name` among `options`, and refuse a value below `least`."""
    return flags.DEFINE(_CountParser(lower_bound=least), name, default, purpose, options, flags.ArgumentSerializer())
